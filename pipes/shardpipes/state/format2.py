"""What is particular to states of format 2, which have the same layout as those of format 3.

Three more differences are handled where they arise. Such a state has no sample of its files'
content (`state/content.py`), and no counts for a cycled mix (`Cycle._replay_laps`). A run that
resumes from it keeps that format's order for a scheduled mix (`Run.order_format`).
"""

# By stage, the arguments that formats 1 and 2 did not record, so their states can't be checked for.
UNRECORDED_ARGUMENTS: dict[str, set[str]] = {
    "filter": {"input_col", "branch"},
    "flatmap": {"input_col"},
    "groupby": {"guaranteed_group_size", "drop_remaining"},
    "source": {"presharded"},
    "unbatch": {"unbatch_level"},
}
