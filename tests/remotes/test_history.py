from msgspec.structs import replace

from guard.remotes.history import compare, history_of

from support.records import make_run


def test_a_final_record_is_ahead_of_one_whose_attempt_had_only_just_ended(project):
    run = make_run(project)
    final = run.read_manifest()
    closing, queued = (replace(final, state=state) for state in ("running", "queued"))
    assert compare(history_of(run, final, []), history_of(run, closing, [])) == "ahead"
    assert compare(history_of(run, final, []), history_of(run, queued, [])) == "same"
