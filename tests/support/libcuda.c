/* A stand-in for libcuda.so.1. Each call is answered by libcuda.py, over $LIBCUDA_STAND_IN. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3 };
static int initialized;

static int ask(const char *call, int pid, int *state) {
    struct sockaddr_un address = {AF_UNIX};
    strcpy(address.sun_path + 1, getenv("LIBCUDA_STAND_IN"));
    int line = socket(AF_UNIX, SOCK_STREAM, 0), reply[2] = {999};
    if (!initialized) return NOT_INITIALIZED;
    connect(line, (void *)&address, sizeof address.sun_family + 1 + strlen(address.sun_path + 1));
    dprintf(line, "%s %d\n", call, pid);
    recv(line, reply, sizeof reply, MSG_WAITALL);
    close(line);
    if (state) *state = reply[1];
    return reply[0];
}

/* Of the 64 bytes of arguments, those from `first` on are reserved, and must be zero. */
static int checked(const char *call, int pid, char *arguments, int first) {
    for (int i = first; i < 64; i++) if (arguments[i]) return INVALID_VALUE;
    return ask(call, pid, NULL);
}

int cuInit(unsigned flags) { initialized = !flags; return flags ? INVALID_VALUE : ask("Init", 0, NULL); }
int cuCheckpointProcessGetState(int pid, int *state) { return ask("GetState", pid, state); }
int cuCheckpointProcessLock(int pid, char *a) { return checked("Lock", pid, a, 4); }
int cuCheckpointProcessCheckpoint(int pid, char *a) { return checked("Checkpoint", pid, a, 0); }
int cuCheckpointProcessRestore(int pid, char *a) { return checked("Restore", pid, a, 0); }
int cuCheckpointProcessUnlock(int pid, char *a) { return checked("Unlock", pid, a, 0); }
