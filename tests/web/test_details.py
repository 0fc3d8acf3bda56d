from guard.provenance import fingerprints
from guard.web.details import redacted_output

from support.pages import started_run

KEY = "-----BEGIN PRIVATE KEY-----\n" + "MIIEvQsecretBADANBgkq\n" * 30 + "-----END PRIVATE KEY-----"


def test_no_part_of_a_secret_shows_wherever_the_end_of_a_log_is_cut(project):
    run = started_run(project)
    fingerprints.note(run, ["only-known-secret"])
    for around_bytes in (64 * 1024, 80 * 1024):
        for after_bytes in range(around_bytes - 750, around_bytes + 9, 47):
            run.log_file.write_text(f"{KEY}\nonly-known-secret\n" + "1%\r" * (after_bytes // 3))
            shown = redacted_output(run, 200)
            assert shown[-1] == "1%" and "secret" not in "".join(shown)
