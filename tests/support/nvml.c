/* A stand-in for libnvidia-ml.so.1. Each call reads the file that $NVML_STAND_IN names, whose lines
 * are `DEVICE.KEY=VALUE`. A handle is its DEVICE number, and device 0 is the driver. See nvml.py. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE, LOST = 15 };
typedef uintptr_t device;
typedef unsigned long long u64;

static __thread char state[1 << 16];

static void load(void) {
    FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
    state[file ? fread(state, 1, sizeof state - 1, file) : 0] = 0;
    if (file) fclose(file);
}

static char *find(device d, const char *key) {
    char start[128];
    int length = snprintf(start, sizeof start, "\n%lu.%s=", (unsigned long)d, key);
    char *line = strstr(state, start);
    return line ? line + length : NULL;
}

static u64 number(device d, const char *key) {
    char *value = find(d, key);
    return value ? strtoull(value, NULL, 10) : 0;
}

/* The error that this call is to give, after any hang. `key` is what it reads. */
static int refusal(device d, const char *call, const char *key) {
    for (load(); number(0, "hang"); load()) usleep(10000);
    if (number(0, call)) return number(0, call);
    if (number(d, "lost")) return LOST;
    if (number(d, call)) return number(d, call);
    return find(d, key) ? OK : NOT_SUPPORTED;
}
#define BEGIN(d, key) int error = refusal(d, __func__, key); if (error) return error
#define TEXT(d, key) BEGIN(d, key); char *v = find(d, key); \
    snprintf(out, size, "%.*s", (int)strcspn(v, "\n"), v); return OK
#define NUMBER(d, key, out) BEGIN(d, key); out = number(d, key); return OK

int nvmlInitWithFlags(unsigned flags) { BEGIN(0, "count"); return OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return "Stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { TEXT(0, "version"); }
int nvmlDeviceGetCount_v2(unsigned *out) { NUMBER(0, "count", *out); }
int nvmlDeviceGetUUID(device d, char *out, unsigned size) { TEXT(d, "uuid"); }
int nvmlDeviceGetName(device d, char *out, unsigned size) { TEXT(d, "name"); }
int nvmlDeviceGetPowerUsage(device d, unsigned *out) { NUMBER(d, "power_mw", *out); }
int nvmlDeviceGetUtilizationRates(device d, unsigned *out) { NUMBER(d, "utilization", out[0]); }
int nvmlDeviceGetMaxMigDeviceCount(device d, unsigned *out) { NUMBER(d, "mig_slots", *out); }

int nvmlDeviceGetTemperature(device d, int sensor, unsigned *out) {
    if (sensor != 0) return INVALID_ARGUMENT;
    NUMBER(d, "temperature", *out);
}

int nvmlDeviceGetTemperatureV(device d, struct { unsigned version, sensor; int degrees; } *out) {
    if (out->sensor != 0) return INVALID_ARGUMENT;
    NUMBER(d, "temperature", out->degrees);
}

int nvmlDeviceGetTemperatureThreshold(device d, int threshold, unsigned *out) {
    NUMBER(d, threshold == 1 ? "slowdown" : threshold == 3 ? "max_operating" : "other", *out);
}

int nvmlDeviceGetPowerManagementLimitConstraints(device d, unsigned *least, unsigned *most) {
    *most = 999000;
    NUMBER(d, "min_power_limit_mw", *least);
}

int nvmlDeviceGetEnforcedPowerLimit(device d, unsigned *out) {
    NUMBER(d, "power_limit_mw", *out);
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *out) {
    BEGIN(index + 1, "uuid");
    *out = index + 1;
    return OK;
}

int nvmlDeviceGetMigDeviceHandleByIndex(device d, unsigned slot, device *out) {
    BEGIN(d, "mig_slots");
    *out = d * 100 + slot;
    return find(*out, "uuid") ? OK : NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(device d, struct { u64 total, free, used; } *out) {
    BEGIN(d, "total");
    out->total = number(d, "total");
    out->used = number(d, "used") + number(d, "reserved");
    out->free = out->total - out->used;
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(
    device d, struct { unsigned version; u64 total, reserved, free, used; } *out
) {
    BEGIN(d, "total");
    if (out->version != (2 << 24 | sizeof *out)) return INVALID_ARGUMENT;
    out->total = number(d, "total");
    out->reserved = number(d, "reserved");
    out->used = number(d, "used");
    out->free = out->total - out->reserved - out->used;
    return OK;
}

typedef struct { unsigned pid; u64 bytes; unsigned gpu_instance, compute_instance; } process;

/* The value is a count, then a pid and a size for each process. */
static int list(device d, unsigned *count, process *out) {
    char *next = find(d, "processes");
    unsigned room = *count;
    *count = strtoul(next, &next, 10);
    if (*count > room) return INSUFFICIENT_SIZE;
    for (unsigned i = 0; i < *count; i++) {
        out[i].pid = strtoul(next, &next, 10);
        out[i].bytes = strtoull(next, &next, 10);
    }
    return OK;
}

int nvmlDeviceGetComputeRunningProcesses_v2(device d, unsigned *count, process *out) {
    BEGIN(d, "processes");
    return list(d, count, out);
}

int nvmlDeviceGetComputeRunningProcesses_v3(device d, unsigned *count, process *out) {
    BEGIN(d, "processes");
    return list(d, count, out);
}
