"""The checks, of which there is one for each promise.

A check is given a case, the passes of its unbroken run by epoch and rank, and the promises that
`explain()` made. It returns whether it applied to the case, or raises `Broken`.
"""

from collections import Counter
from dataclasses import replace
from itertools import chain, count, islice

from fuzz_loaders import ENDLESS_STEPS, as_rank, build, make_loader, promised, run, run_rank
from fuzz_model import ENOUGH_TO_STIR
from fuzz_recipes import Case, Recipe
from fuzz_samples import CALLS, key_of, leaves, tidy
from fuzz_table import CYCLES, ROWS, SHUFFLES
from fuzz_workers import workers_that_are_lost

_meters = count()
# After a resume on other ranks, an endless pipe must stay within what the unbroken run has shown.
_ENDLESS_STEPS_BEFORE, _ENDLESS_STEPS_AFTER = 6, 2


class Broken(Exception):
    """The library did not do what the docs promise."""


def expect(condition, complaint):
    if not condition:
        raise Broken(complaint)


def expect_equal(got, wanted, what):
    if got != wanted:
        raise Broken(f"{what}\n  got    {got!s:.600}\n  wanted {wanted!s:.600}")


def expect_within(items, others, complaint):
    if beyond := Counter(items) - Counter(others):
        raise Broken(f"{complaint}: {list(beyond.elements())!s:.600}")


def expect_same_samples(got, wanted, what):
    expect_within(wanted, got, f"{what} loses")
    expect_within(got, wanted, f"{what} adds")


def teams(model, passes):
    """Group the ranks' passes into teams, each of which makes up one whole epoch."""
    return [passes] if model.ranks_share else [[rank_pass] for rank_pass in passes]


def samples(team, start=0, stop=None):
    return [leaf for rank_pass in team for leaf in leaves(rank_pass.steps[start:stop])]


def _comparable(model, delivered):
    """Drop the notes of these samples if those depend on how the batches were cut."""
    return [key_of(sample) for sample in delivered] if model.batch_notes else delivered


def _fits_model(model, got):
    keys = [key_of(sample) for sample in got]
    expect_within(set(keys), set(model.keys), "not in the data")
    if model.endless:
        return
    if model.remainder != "drop":
        expect_within(model.sure if model.remainder == "keep" else set(model.sure), keys, "lost")
    if model.remainder != "pad" and not model.repeats:
        expect_within(keys, model.keys, "repeated")
    if model.remainder == "keep":
        expect(
            model.samples.least <= len(keys) <= model.samples.most,
            f"{len(keys)} samples: {model.samples}",
        )


def exactly_once(case, epochs, promises):
    """Each sample comes once, unless the docs say that the pipe pads, drops or repeats."""
    model = case.model
    for passes in epochs:
        expect(
            model.endless or all(rank_pass.ended for rank_pass in passes), "the epoch does not end"
        )
        for team in teams(model, passes):
            _fits_model(model, samples(team))
            steps = sum(len(rank_pass.steps) for rank_pass in team)
            if not (model.endless or case.lanes) and model.remainder == "keep":
                expect(
                    model.items.least <= steps <= model.items.most, f"{steps} items: {model.items}"
                )
        if model.ordered and model.consumers == 1 and not case.lanes:
            keys = tuple(map(key_of, samples(passes)))
            expect_equal(keys, model.first_keys(len(keys)), "the order")
    if "exactly once" in promises and case.ranks > 1:
        expect(model.ranks_share, "promised, but each rank gets every sample")
    return "exactly once" in promises and model.complete


def exact_len(case, epochs, _):
    if case.torch_loader and case.batch_size and not case.pipe_model.counted:
        return False  # The length is then torch's own estimate.
    if case.torch_loader and not case.model.counted and case.recipe.has("header", "cycle_until"):
        return False  # As in torchdata, a DataPipe's `header` states its limit as the length.
    for rank_pass in chain.from_iterable(epochs):
        if rank_pass.length is None:
            expect(case.model.endless or not case.model.counted, "a counted pipe has no len()")
        elif rank_pass.ended or rank_pass.length < len(rank_pass.steps):
            expect_equal(rank_pass.length, len(rank_pass.steps), "len(), against the steps")
    return epochs[0][0].length is not None


def fresh_order(case, epochs, promises):
    orders = [[key_of(sample) for sample in samples(passes)] for passes in epochs]
    if not ("a fresh order" in promises and case.model.stirred):
        return False
    # The steps that are taken of an endless concat may all come before its shuffled input.
    if len(orders[0]) < ENOUGH_TO_STIR or (case.model.endless and case.recipe.has("concat")):
        return False
    lists_files = case.recipe.has("file_lister", "dialect_csv", "dialect_tar")
    if case.shuffle and lists_files and not case.pipe_model.sharding:
        return False  # The loader shuffles only the files, and there are few of those.
    expect(len(set(map(tuple, orders))) == len(orders), f"two epochs are alike: {orders[0]}")
    return True


def _expect_equal_steps(case, passes):
    steps = [len(rank_pass.steps) if rank_pass.ended else "endless" for rank_pass in passes]
    expect(len(set(steps)) == 1, f"the ranks' steps are {steps}")
    expect(case.model.items.least < float("inf") or steps[0] == "endless", "an endless pipe ends")


def no_rank_waits(case, epochs, promises):
    if "no rank waits" not in promises or (case.torch_loader and case.batch_size):
        return False
    for passes in epochs:
        _expect_equal_steps(case, passes)
    return case.ranks > 1


def own_share_only(case, epochs, promises):
    model, meter = case.model, next(_meters)
    if "own share only" not in promises or case.processes or model.consumers == 1:
        return False
    if model.reads == float("inf") or model.endless or model.remainder == "pad":
        return False
    if model.recipe.has("skipping_map", "skipping_tokenize"):
        return False  # A consumer whose samples all fail tries some of the others'.
    if "own share only" not in promised(case, meter):
        return False
    [passes] = run(case, meter=meter)
    for what in ("read", "map"):
        calls, needed = CALLS.pop((meter, what), 0), model.reads * len(teams(model, passes))
        expect(calls <= needed, f"{calls} calls to {what} a sample, where {needed} would do")
    return True


def _rounded(usage):
    """The figures of `stats()`, of which those that are estimates may differ by rounding."""
    return {
        (name, figure): round(amount, 6)
        for name, figures in usage.items()
        for figure, amount in figures.items()
    }


def _total_usage(passes):
    """The items and sizes that these ranks have taken from each input by the end of the pass."""
    total = Counter()
    for rank_pass in passes:
        for name, figures in rank_pass.usage[-1].items():
            total.update({(name, figure): figures[figure] for figure in ("items", "size")})
    return {key: round(amount, 6) for key, amount in total.items()}


def _expect_same_rest(rest, unbroken, index, where):
    """The pass `rest` began at a state of `unbroken`, and must go on just as that did."""
    steps, usage = unbroken.steps[index:], unbroken.usage[index:]
    expect_equal(rest.steps if unbroken.ended else rest.steps[: len(steps)], steps, where)
    for step, (got, wanted) in enumerate(zip(rest.usage, usage, strict=False)):
        expect_equal(_rounded(got), _rounded(wanted), f"stats(), {step} steps into {where}")


def exact_resume(case, epochs, promises):
    """A rank that resumes on the same layout continues with the same batches and `stats()`."""
    if "exact resume" not in promises or case.torch_loader:
        return False
    rank = case.some_rank
    broken, following = (passes[rank] for passes in epochs[case.save_epoch :])
    save_points = [case.save_points[rank]]
    if not isinstance(save_points[0], float):
        save_points.append(case.save_at)
    if case.recipe.has(*CYCLES, "mix_for_ever", "named_mix_for_ever"):
        # These fall in later laps. A named mix carries its counts into those, so it gets more.
        later = 4 if case.recipe.has("named_mix") else 1
        save_points += [(later + nth + case.save_at) / (2 * later) for nth in range(later)]
    for number, index in enumerate(dict.fromkeys(map(broken.index_of, save_points))):
        state, after_loop = broken.states[index], index > len(broken.steps)
        when = "the loop" if after_loop else f"step {index}"
        where = f"rank {rank}, resumed after {when} of epoch {case.save_epoch}"
        if after_loop:
            _expect_same_rest(*run_rank(case, rank, state=state), following, 0, where)
            continue
        # To save time, only the first resume goes on into the next epoch.
        rest, *next_epoch = run_rank(case, rank, 1 if number else 2, state=state)
        _expect_same_rest(rest, broken, index, where)
        expect_equal(rest.length, broken.length, f"len() of {where}")
        if next_epoch and broken.ended:
            _expect_same_rest(next_epoch[0], following, 0, f"{where}, in the next epoch")
        elif next_epoch:
            # The two passes were cut off at different steps, so they have used different amounts.
            expect_equal(next_epoch[0].steps, following.steps, f"{where}, in the next epoch")
    return True


def _with_batch_size(case, size_for):
    """The case with another size for its last batch stage, or None if there is no such stage."""

    def resized(recipe):
        if "drop_last" in recipe.arguments:
            size = size_for(recipe.arguments["size"])
            return size and replace(recipe, arguments=recipe.arguments | {"size": size})
        inner = recipe.name != "shard" and len(recipe.inputs) == 1 and resized(recipe.inputs[0])
        return inner and replace(recipe, inputs=(inner,))

    if case.batch_size:
        size = size_for(case.batch_size)
        return case.but(batch_size=size) if size else None
    recipe = case.model.sharding and resized(case.recipe)
    return case.but(recipe=recipe) if recipe else None


def elastic_resume(case, epochs, promises):
    """A resume on another layout gives the samples that were left."""
    if case.torch_loader:
        return False
    model, before = case.model, epochs[case.save_epoch]
    if "states of all ranks" in promises:
        return _resumes_with_all_states(case, before, case.other_ranks)
    if "elastic resume" in promises:
        return _resumes_with_any_state(case, before, promises)
    if model.sharding and not model.ranks_share and before[0].ended and before[0].length is None:
        # Each rank has an epoch of its own, so the ranks must stay, but the workers may change.
        return _resumes_with_all_states(case, before, case.ranks)
    return False


def _resumes_with_any_state(case, before, promises):
    """A counted pipe resumes from one rank's state on other ranks, workers and batch size."""
    model, saver = case.model, before[case.some_rank]
    step = saver.index_of(case.save_points[0])
    after_loop = step > len(saver.steps)
    if not after_loop:
        step = min(step, *(len(rank_pass.steps) for rank_pass in before))
    # A state may count batches, and not samples. Their size must then stay.
    counts_batches = "the same batch sizes" in promises
    other = (not counts_batches and _with_batch_size(case, lambda _: case.other_size)) or case
    other = other.but(ranks=case.other_ranks, workers=case.other_workers)
    where = f"a resume after step {step} of epoch {case.save_epoch} as\n{other}\n"
    [rest] = run(other, state=saver.states[step])
    if after_loop or not step:
        # A whole epoch begins on the new layout, which may give it another order.
        exactly_once(other, [rest], ())
        return True
    for old, new in zip(teams(model, before), teams(model, rest), strict=False):
        got = _comparable(model, samples(old, 0, step) + samples(new))
        if not old[0].ended and counts_batches:
            # The batches are handed out in another order, so the unbroken run has not shown all.
            _fits_model(model, got)
        elif not old[0].ended:
            _expect_same_beginning(got, old, model, where)
        elif "exactly once" in promises or not _pads_or_drops(case):
            expect_same_samples(got, _comparable(model, samples(old)), where)
            if model.ranks_share:
                expect_equal(_total_usage(new), _total_usage(old), f"stats() after {where}")
        elif model.sharding and model.sharding["remainder"] == "pad":
            expect_within(set(model.sure), map(key_of, got), f"{where} loses")
        elif not model.repeats:
            expect_within(map(key_of, got), model.keys, f"{where} repeats")
    # `remainder="keep"` repeats nothing, so with too few samples some ranks go without.
    too_few = saver.ended and _too_few_left(case, before, step, other.ranks, counts_batches)
    can_be_equal = not too_few and "then end as" not in promises
    if rest[0].ended and can_be_equal and "no rank waits" in promises & promised(other):
        _expect_equal_steps(other, rest)
    return True


def _last_batching(case):
    """Return the name of the last stage that makes batches after the shard, if there is one."""
    if case.batch_size:
        return "batch"
    recipe = case.recipe
    while case.model.sharding and recipe.name != "shard" and len(recipe.inputs) == 1:
        if "drop_last" in recipe.arguments or recipe.name == "batch_by":
            return recipe.name
        [recipe] = recipe.inputs
    return None


def _too_few_left(case, before, step, ranks, counts_batches):
    """Whether the items that are left after `step` can't give so many ranks equal steps."""
    left = [batch for rank_pass in before for batch in rank_pass.steps[step:]]
    items = sum(map(len, left)) if _last_batching(case) else len(left)
    # Batches that a state counts can be split, but not merged.
    steps = -(-len(left) // ranks) if counts_batches else 1
    return case.model.ranks_share and 0 < items < steps * ranks


def _batches(passes, start=0, stop=None):
    return [repr(step) for rank_pass in passes for step in rank_pass.steps[start:stop]]


def _resumes_with_all_states(case, before, other_ranks):
    """An uncounted pipe resumes on another layout, and from there back on the first.

    Each rank saves at a step of its own. The batches of the epoch stay what they were.
    """
    share = case.model.ranks_share
    unbroken = passes = before if share else before[:1]
    ended, whole = all(rank_pass.ended for rank_pass in unbroken), _batches(unbroken)
    seen, story, saved_on = [], "", case
    for layout in (case.but(ranks=other_ranks, workers=case.other_workers), case):
        is_first, same_ranks = passes is unbroken, layout.ranks == saved_on.ranks
        save_points = case.save_points if is_first else case.save_points[::-1]
        saves = [
            (old, old.index_of(point)) for old, point in zip(passes, save_points, strict=False)
        ]
        if not ended and not (is_first and same_ranks):
            latest = _ENDLESS_STEPS_BEFORE if is_first else _ENDLESS_STEPS_AFTER
            saves = [(old, min(index, latest)) for old, index in saves]
        steps = ["the loop" if index > len(old.steps) else index for old, index in saves]
        story += f"saved after {steps} of epoch {case.save_epoch}, and resumed as\n{layout}\n"
        anew = set(steps) == {"the loop"} or (is_first and set(steps) == {0})

        # On the same ranks each needs only its own state, once all have begun the epoch.
        own_will_do = same_ranks and all(steps) and case.other_lanes % 2
        states = [old.states[index] for old, index in saves]
        options = {
            "saving": 0 if is_first else None,
            "finishing": None if anew else case.save_epoch,
            # A pipe that the model takes for endless may have ended, and is then run to its end.
            "endless_steps": 4 * ENDLESS_STEPS if ended else _ENDLESS_STEPS_AFTER,
        }
        passes = []
        for rank in range(layout.ranks if share else 1):
            state = states[rank] if own_will_do else f"[{','.join(states)}]"
            passes += run_rank(layout, rank, state=state, **options)
        if anew:
            # A whole epoch begins on the new layout, which may give it other batches.
            if not case.lanes:
                exactly_once(layout, [passes], ())
            return not case.lanes

        seen += [batch for old, index in saves for batch in _batches([old], 0, index)]
        if ended:
            expect_same_samples(seen + _batches(passes), whole, story)
            if share or other_ranks == case.ranks:
                expect_equal(_total_usage(passes), _total_usage(unbroken), f"stats(), {story}")
        elif is_first and same_ranks:
            for rest, (old, index) in zip(passes, saves, strict=True):
                shown = min(len(old.steps) - index, _ENDLESS_STEPS_AFTER)
                expect_equal(rest.steps[:shown], old.steps[index:][:shown], story)
            if max(index for _, index in saves) > _ENDLESS_STEPS_BEFORE:
                break
        else:
            expect_within(seen + _batches(passes), whole, f"{story} adds")
        saved_on = layout
    return True


def lanes_hold(case, _, promises):
    """Under `lanes=`, every layout gives the batches of that many ranks, and resumes on any."""
    if case.torch_loader or "it holds under" not in promises or case.other_size == 5:
        return False
    model, laned = case.model, case.but(lanes=case.other_lanes)
    if "states of all ranks" not in promises:
        return _counted_lanes_hold(laned, promises)
    as_ranks = case.but(ranks=laned.lanes, workers=0).model
    if as_ranks.may_starve and not model.may_starve:
        return False  # The library may refuse an empty lane, which would look like a failure.
    [[alone]] = run(laned.but(ranks=1, workers=0))
    if as_ranks.ranks_share:
        _fits_model(as_ranks, samples([alone]))
    [passes] = run(laned, saving=0)
    for team in teams(model, passes):
        if alone.ended:
            expect_same_samples(_batches(team), _batches([alone]), f"{laned}\n")
        elif not (as_ranks.may_starve or case.recipe.has("apply")):
            for step in range(len(alone.steps) // len(team)):
                wanted = _batches([alone], step * len(team), (step + 1) * len(team))
                expect_same_samples(_batches(team, step, step + 1), wanted, f"{laned}\nstep {step}")
    _resumes_with_all_states(laned.but(save_epoch=0), passes, case.other_ranks)
    return True


def _counted_lanes_hold(laned, promises):
    """A counted pipe has the same global batches, and resumes from one rank's state."""
    [passes] = epochs = run(laned, saving=0)
    exact_len(laned, epochs, promises)
    counts_batches = "the same batch sizes" in promises
    if counts_batches:
        [[alone]] = run(laned.but(ranks=1, workers=0))
        # The last batches may be split, to give the ranks equal steps.
        for step in range((len(alone.steps) - laned.lanes) // laned.ranks - 4):
            wanted = _batches([alone], step * laned.ranks, (step + 1) * laned.ranks)
            expect_equal(_batches(passes, step, step + 1), wanted, f"{laned}\nstep {step}")
    else:
        same_global_batches(laned, epochs, {"same global batches"})
    # Such batches are padded and dropped as on so many ranks as there are lanes.
    if not (counts_batches and _pads_or_drops(laned)):
        _fits_model(laned.model, samples(passes))
        _resumes_with_any_state(laned.but(save_epoch=0), passes, promises)
    return True


def _with_auto_remainder(part):
    arguments = part.arguments | {"remainder": "auto"}
    return replace(part, arguments=arguments) if part.name == "shard" else part


def auto_fills_the_last_step(case, epochs, promises):
    """`remainder="auto"` is "keep", plus a last batch for every rank of a shuffled pass."""
    kept = epochs[0]
    if case.torch_loader or case.model.remainder != "keep" or not case.model.ranks_share:
        return False
    if kept[0].length is None or len({len(rank_pass.steps) for rank_pass in kept}) == 1:
        return False
    auto = case.but(recipe=case.recipe.rewritten(_with_auto_remainder))
    [passes] = run(auto, saving=0)
    for ours, theirs in zip(passes, kept, strict=True):
        wanted = len((kept[0] if "a fresh order" in promises else theirs).steps)
        expect_equal((ours.length, len(ours.steps)), (wanted, wanted), f"the steps of\n{auto}\n")
        expect_equal(ours.steps[: len(theirs.steps)], theirs.steps, f"{auto}\n")
    last = passes[-1]
    for step in {0, max(len(last.steps) - 1, 0)}:
        [rest] = run_rank(auto, case.ranks - 1, state=last.states[step])
        _expect_same_rest(rest, last, step, f"{auto}\nresumed after step {step}")
    return True


def schedule_restarts(case, *_):
    """A counted mix starts its schedule again in every lap of a cycle, and in every epoch."""
    if case.processes:
        return False
    opening_steps = 4
    phases = [(0, (1, 0, 0)), (opening_steps, (1, 1, 1))]
    for mix in case.recipe.without("shard").walk():
        if mix.name != "named_mix" or len(mix.arguments["phases"]) < 2:
            continue
        # The mix gets a schedule that shows in every lap, as it opens with the first input alone.
        mix = replace(mix, arguments=mix.arguments | {"phases": phases})
        alone = Case(Recipe("cycle", {"count": 3}, (mix,)), seconds=case.seconds)
        if not alone.model.counted or alone.model.endless:
            continue
        first_input = mix.inputs[0].model(alone.blank)
        opening = min(opening_steps, first_input.items.least)
        for epoch, [rank_pass] in enumerate(run(alone, 2)):
            for lap in range(3):
                start = lap * len(rank_pass.steps) // 3
                keys = set(map(key_of, samples([rank_pass], start, start + opening)))
                where = f"lap {lap} of epoch {epoch} of\n{alone}\n"
                expect_within(keys, first_input.keys, f"{where} begins with another input")
        return True
    return False


def threads_agree(case, epochs, _):
    """Worker threads give the same batches and states as worker processes."""
    if case.torch_loader or not case.workers or case.other_size != 2:
        return False
    theirs = epochs[case.save_epoch][case.some_rank]
    passes = case.save_epoch + 1
    ours = run_rank(case.but(threads=True), case.some_rank, passes, saving=case.save_epoch)[-1]
    expect_equal((ours.steps, ours.states), (theirs.steps, theirs.states), "from threads")
    return True


def lost_workers_agree(case, epochs, _):
    """A worker that replaces a lost one gives the same batches and states."""
    if case.torch_loader or not case.workers or case.other_size != 1 or case.save_at > 0.5:
        return False
    theirs = epochs[case.save_epoch][case.some_rank]
    with workers_that_are_lost():
        ours = run_rank(case, case.some_rank, case.save_epoch + 1, saving=case.save_epoch)[-1]
    expect_equal((ours.steps, ours.states), (theirs.steps, theirs.states), "from lost workers")
    return True


def seeks_agree(case, epochs, _):
    """`batch_at` and `skip` find the batches that iterating gives."""
    if case.torch_loader or case.other_size != 5 or not (steps := epochs[0][case.some_rank].steps):
        return False
    step = int(case.save_at * len(steps))
    with as_rank(case, case.some_rank):
        loader = make_loader(case)
        expect_equal(tidy(loader.batch_at(step)), steps[step], f"batch_at({step})")
        loader.skip(step)
        rest = list(map(tidy, islice(loader, len(steps) - step)))
        expect_equal(rest, steps[step:], f"after skip({step})")
    return True


def indices_agree(case, *_):
    """`pipe[i]` and the repr's length are those of `list(pipe)`."""
    if case.other_size % 2 or not case.pipe_model.counted:
        return False
    with as_rank(case, case.some_rank):
        pipe = build(case)
        pipe.set_epoch(case.save_epoch)
        shown, endless = repr(pipe), case.pipe_model.endless
        position = int(case.save_at * (size := ENDLESS_STEPS if endless else len(pipe)))
        got = [tidy(pipe[position])] if position < size else []
        expect_equal(
            got, list(map(tidy, islice(pipe, position, position + 1))), f"pipe[{position}]"
        )
    if not (endless or "see len()" in shown):
        expect(shown.startswith(f"<Pipe ({size:,} item"), f"{size} items, but {shown}")
    return bool(got)


def _pads_or_drops(case):
    arguments = [part.arguments for part in case.recipe.walk()]
    uneven = (
        given.get("drop_last") or given.get("remainder", "keep") != "keep" for given in arguments
    )
    return case.drop_last or any(uneven)


def _expect_same_beginning(got, team, model, what):
    """Expect `got` to be the beginning of the team's endless order.

    Each step covers a range of that order, so `got` must end between two of the team's steps.
    """
    for step in range(len(team[0].steps) + 1):
        beginning = _comparable(model, samples(team, 0, step))
        if len(beginning) > len(got):
            expect_within(got, beginning, f"{what} adds")
            return
        expect_within(beginning, got, f"{what} loses")


def _spread_over(case, ranks):
    """The case with the same global batch size on so many ranks, if they divide it."""
    other = _with_batch_size(
        case, lambda size: None if size * case.ranks % ranks else size * case.ranks // ranks
    )
    return other and other.but(ranks=ranks)


def same_global_batches(case, epochs, promises):
    if "same global batches" not in promises or case.torch_loader:
        return False
    model = case.model
    other = model.ranks_share and (_spread_over(case, case.other_ranks) or _spread_over(case, 1))
    other = (other or case).but(workers=case.other_workers)
    ours, theirs = (teams(model, passes)[0] for passes in (epochs[0], run(other)[0]))
    steps = max(len(rank_pass.steps) for rank_pass in (*ours, *theirs)) - 2
    for step in range(steps):
        got, wanted = (_comparable(model, samples(team, step, step + 1)) for team in (theirs, ours))
        expect_same_samples(got, wanted, f"step {step} of\n{other}\n")
    return steps > 0 and (other.ranks, other.workers) != (case.ranks, case.workers)


def sides_agree(case, *_):
    """An index and a stream of the same data give one consumer the same items."""
    if case.processes:
        return False
    recipe = case.recipe.without(*SHUFFLES, "local_shuffle", "shard")
    if Case(recipe.over("range")).slow and not case.slow:
        return False
    drawn = any(ROWS[part.name].drawn for part in recipe.walk())
    results = []
    for source in ("range", "generator"):
        side = Case(recipe.over(source), seconds=case.seconds)
        epochs = run(side, 2 if recipe.has("in_memory_cache") else 1)
        try:
            exactly_once(side, epochs, ())
        except Broken as broken:
            raise Broken(f"{broken}\nin\n{side}") from None
        results.append([rank_pass.steps for [rank_pass] in epochs])
    if not drawn:
        expect_equal(*results, f"over an index, against\n{side}")
    return not drawn or side.model.complete


def cache_is_transparent(case, epochs, _):
    """A pipe gives the same samples with `in_memory_cache` as without it."""
    if not case.recipe.has("in_memory_cache"):
        return False
    model, bare = case.model, case.but(recipe=case.recipe.without("in_memory_cache"))
    if case.recipe.has("random_split") and not model.counted:
        return False  # A cache may keep the split from the index, which gives other subsets.
    # Of two shuffles around `sample`, the first is left out unless another stage runs before it.
    # Any cache in such a pipe might be that stage.
    if case.recipe.has("sample") and case.recipe.code().count(".shuffle(") > 1:
        return False
    # In an uncounted pipe a cache may keep the shuffle or the shard from moving past it.
    in_order = model.counted or (model.consumers == 1 and not model.shuffled and not case.shuffle)
    if not in_order and (
        case.pipe_model.regrouped or not model.complete or model.remainder != "keep"
    ):
        return False
    for epoch, (ours, theirs) in enumerate(zip(epochs, run(bare, len(epochs)), strict=True)):
        what = f"in epoch {epoch} the cache"
        if in_order:
            expect_equal(
                [rank_pass.steps for rank_pass in ours],
                [rank_pass.steps for rank_pass in theirs],
                what,
            )
        else:
            expect_same_samples(samples(ours), samples(theirs), what)
    return True


CHECKS = [
    *(exactly_once, exact_len, fresh_order, no_rank_waits, own_share_only, exact_resume),
    *(elastic_resume, same_global_batches, sides_agree, cache_is_transparent),
    *(lanes_hold, seeks_agree, indices_agree, threads_agree, schedule_restarts),
    *(auto_fills_the_last_step, lost_workers_agree),
]
