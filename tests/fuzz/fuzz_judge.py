"""The judge runs a case through the checks, and tells failures from documented refusals."""

import re
import traceback
import warnings
from dataclasses import dataclass, field
from unittest import mock

import fuzz_checks
from fuzz_checks import Broken
from fuzz_loaders import Hang, promised, run
from fuzz_model import Unfit
from fuzz_steps import steps_have_one_input
from fuzz_workers import loader_workers

import shardpipes as sp
from shardpipes import settings

CHECKS = [*fuzz_checks.CHECKS, steps_have_one_input]
# A deliberate refusal goes on to say what to write instead.
_REMEDY = re.compile(r"[.;] (and )?(use|omit|leave|give|run|call|pass|write)\b", re.IGNORECASE)


@dataclass
class Verdict:
    """Which checks applied to a case, and whether the case was refused or failed."""

    checked: list = field(default_factory=list)
    refusal: str | None = None
    failure: str | None = None  # This names the check, and the kind of error.
    details: str = ""

    @property
    def hung(self):
        return bool(self.failure) and self.failure.endswith(Hang.__name__)


def judge(case, checks=CHECKS):
    verdict, doing = Verdict(), "first use"
    workers = loader_workers(case.processes)
    with warnings.catch_warnings(action="ignore"), workers, mock.patch.dict(vars(settings.current)):
        try:
            try:
                promises = promised(case)
                saving = None if case.torch_loader else case.save_epoch
                epochs = run(case, case.save_epoch + 2, saving=saving)
            except ValueError as error:
                if not _is_refusal(error, case):
                    raise
                return Verdict(refusal=str(error))
            # The checks then run short of memory, and compare with passes that had plenty.
            if case.other_lanes % 2:
                sp.configure(memory_limit=0)
            for check in checks:
                doing = check.__name__
                if _could_judge(check, case, epochs, promises):
                    verdict.checked.append(doing)
        except Broken as broken:
            verdict.failure, verdict.details = doing, str(broken)
        except (Exception, Hang) as error:
            verdict.failure = f"{doing} raises {type(error).__name__}"
            verdict.details = "".join(traceback.format_exception(error, limit=-4))
    return verdict


def _could_judge(check, case, epochs, promises):
    try:
        return check(case, epochs, promises)
    except Unfit:
        return False  # The model can't judge the variant that the check compares with.
    except ValueError as error:
        # A check may build a variant of the pipe, which the library may refuse. A resume uses
        # the same pipe, so its only excuse is a share that is empty on the new layout.
        excusable = isinstance(error, sp.DataError) or not check.__name__.endswith("resume")
        layouts = [case]
        if check.__name__ == "elastic_resume":
            layouts.append(case.but(ranks=case.other_ranks, workers=case.other_workers))
        if not (excusable and any(_is_refusal(error, layout) for layout in layouts)):
            raise
        return False


def _is_refusal(error, case):
    """Whether the library turned the pipe down in a way that the docs allow."""
    message = str(error)
    if isinstance(error, sp.StateError):
        return False  # The checks load only states that must be accepted.
    if isinstance(error, sp.DataError):
        if "with stop='first' the mix would give none" in message:
            return True
        return case.model.may_starve and "share" in message and "empty" in message
    return isinstance(error, sp.PipeOrderError) or bool(_REMEDY.search(message))
