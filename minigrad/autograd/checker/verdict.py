"""One whole check: survey the function, and if it fails, find out why."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...engine.guards.rules import is_plain
from ...engine.mode import observing
from ...runtime.callers import call_site, definition, is_ours
from ...runtime.checks import DTypeError
from ...runtime.dtypes import FLOATS, float64
from ...tensors.tensor import Tensor
from ..call import Call
from ..dependence import BackwardError
from . import report
from .blame import Suspect, suspects
from .branches import Coverage
from .causes import NOT_FINITE, likely_cause
from .probe import Probe, Settings
from .report import labelled
from .subject import Subject, host
from .survey import Finding, survey
from .trace import size_of

_BYPASSED = (
    "the gradient bypasses autograd. Look for detach, .data, no_grad, item or numpy on the way to the output, "
    "a tensor that a Function uses without taking it as an argument, or a hook. If a detached value is "
    "meant, as in a straight-through estimator, pass hold_detached=True."
)
_PERTURBED = "The given values hide a mistake. It shows once values that are 0, 1 or all equal are perturbed."
#: A check in which an error of this share of the gradient could hide does not pass.
_MOST_HIDDEN = 0.1
_SECOND = "The first derivative is right. These are the gradients of backward."
_MEANT = "the gradient is not the derivative, though no op of yours is at fault. Pass it as an input to see why."
_UNRECORDED = (
    "backward uses a value that the tape did not record: an intermediate saved by forward, a detached tensor or "
    "a NumPy result. Compute it in backward from the saved inputs or outputs, or mark it once_differentiable."
)


class Outcome(NamedTuple):
    """The paragraphs of a report. A check that passed has some only if it met kinks, and `gaps` for the rest."""

    passed: bool
    paragraphs: list[str]
    gaps: Sequence[str] = ()


def check(subject: Subject, settings: Settings, order: int, upstream: Sequence[Tensor] | None) -> Outcome:
    """Check at the given values, and again away from special ones, and say what was left out."""
    outcome = _check_all(subject, settings, order, upstream)
    if not outcome.passed:
        return outcome
    with observing(coverage := Coverage()):
        probe = Probe(subject, settings)
        probe.backward(np.ones_like(probe.centre))
    gaps = [*coverage.gaps(), *outcome.gaps]
    if floats := [x for x in subject.others if isinstance(x, float) or getattr(x, "dtype", None) in FLOATS]:
        gaps.append(_unchecked([f"an output of type {type(floats[0]).__name__}"], "only tensors have gradients."))
    functions = [step.op.function for step in probe.trace.steps.values() if isinstance(step.op, Call)]
    if rules := sorted({f"{x.__name__}.jvp" for x in functions if hasattr(x, "jvp") and not is_ours(x.__module__)}):
        gaps.append(_unchecked(rules, "only backward is compared."))
    if moved := subject.perturbed():
        quickly = settings._replace(fast_mode=settings.fast_mode is not False)
        try:
            problem = _unmeasurable(Probe(moved, settings))
            again = outcome if problem else _check_all(moved, quickly, order, upstream)
        except Exception as error:  # the function may refuse those values
            problem, again = f"{type(error).__name__}: {error}", outcome
        if not again.passed:
            return Outcome(False, [_PERTURBED, *again.paragraphs])
        gaps += [_unchecked(["values near the given 0s and 1s"], problem.partition("\n")[0])] if problem else []
    return outcome._replace(gaps=gaps)


def _check_all(subject: Subject, settings: Settings, order: int, upstream: Sequence[Tensor] | None) -> Outcome:
    """Check derivatives up to `order`, by the variables and then by what is captured."""
    outcome = first_order(subject, settings) if order == 1 else second_order(subject, settings, upstream)
    if not outcome.passed:
        return outcome
    kinks, gaps = outcome.paragraphs, [*outcome.gaps]
    for each, forward in [(subject, None)] + ([(subject.gradient(upstream), subject)] if order == 2 else []):
        if (captured := each.captured()).variables:
            try:
                outcome = first_order(captured, settings, forward, lenient=True)
            except DTypeError:  # it meets a tensor that could not be found and converted
                outcome = Outcome(True, [], [_unchecked(captured.variables, "the function fails if it is float64.")])
            if not outcome.passed:
                return outcome._replace(paragraphs=[_SECOND] * bool(forward) + outcome.paragraphs)
            kinks, gaps = kinks or outcome.paragraphs, [*dict.fromkeys([*gaps, *outcome.gaps])]
    return Outcome(True, kinks, gaps)


def _unchecked(names: Iterable[str], why: str) -> str:
    return labelled("Not checked", f"{', '.join(names)}: {why}")


def first_order(subject: Subject, settings: Settings, forward: Subject | None = None, lenient: bool = False) -> Outcome:
    """Check the gradients. For second derivatives, `forward` is the function whose backward `subject` is.

    If `lenient`, only NaN or an op of the user's can fail it: nobody asked, and a detached use may be meant.
    """
    probe = Probe(subject, settings)
    if problem := _unmeasurable(probe):
        return Outcome(False, [problem])
    if not lenient:
        _refuse_unseen_outputs(probe)
    outcome = _surveyed(probe, forward, lenient)
    if outcome.passed and not lenient and not probe.agreed:
        # Every element lies on a kink, but there is a derivative a little way off.
        nearby = _surveyed(probe := Probe(subject.nudged(), settings), forward, lenient)
        if not nearby.passed:
            return nearby
        if not probe.agreed:
            raise ValueError("gradcheck: nothing was compared, since the inputs are empty or have no derivative")
    return outcome


def _refuse_unseen_outputs(probe: Probe) -> None:
    others = probe.subject.others
    if unknown := [x for x in others if not (is_plain(x) or isinstance(x, np.ndarray))]:
        raise TypeError(
            f"gradcheck cannot look for tensors in an output of type {type(unknown[0]).__name__}; "
            "return them in tuples, lists, dicts or dataclasses"
        )
    if not probe.finite.any():
        kinds = ", ".join(sorted({type(x).__name__ for x in others}))
        what = f"only {kinds}" if others and not probe.outputs else "no finite floating-point value"
        raise ValueError(f"gradcheck: nothing was compared, since the function returns {what}; it must return tensors")


def _surveyed(probe: Probe, forward: Subject | None, lenient: bool) -> Outcome:
    try:
        findings = survey(probe)
    except BackwardError as error:
        culprit = f"{error.function.__name__}.backward, {definition(error.function.backward)}"
        return Outcome(False, [f"{labelled('At fault', culprit)}\n{labelled('Cause', f'{error}.')}"])
    if any(finding.failed for finding in findings):
        return _explained(probe, findings, forward, lenient)
    return _limited_by_rounding(probe, Outcome(True, report.kinks(findings)))


def _limited_by_rounding(probe: Probe, outcome: Outcome) -> Outcome:
    """Agreement means only as much as the tolerance that rounding has forced."""
    trace, is_chosen = probe.trace, probe.settings.rtol is not None or probe.settings.atol > 0
    (share, tolerance), is_wide = probe.doubt(), trace.narrowest == float64
    if is_wide and (share < 0.01 or is_chosen):
        return outcome
    why = "The outputs are large relative to their changes" if is_wide else f"The values pass through {trace.narrowest}"
    why += "" if is_wide or trace.narrowed == call_site() else f" at {trace.narrowed}"
    text = f"{why}, so an error of up to {tolerance:.2g} could hide: {min(share, 1):.2%} of the largest gradient."
    if share < _MOST_HIDDEN or is_chosen:
        return outcome._replace(gaps=[labelled("Precision", text)])
    return Outcome(False, [labelled("Inconclusive", f"{text} Check a more precise version, or give rtol.")])


def second_order(subject: Subject, settings: Settings, upstream: Sequence[Tensor] | None) -> Outcome:
    """Check the gradients as `create_graph` computes them, and then their gradients."""
    first = first_order(subject, settings._replace(recorded=True))
    if not first.passed:
        return Outcome(False, ["The first derivative is wrong already.", *first.paragraphs])
    second = _surveyed(Probe(subject.gradient(upstream), settings), subject, lenient=False)
    if not second.passed:
        return Outcome(False, [_SECOND, *second.paragraphs])
    return Outcome(True, first.paragraphs or second.paragraphs, first.gaps or second.gaps)


def _unmeasurable(probe: Probe) -> str | None:
    """Why finite differences would mean nothing here."""
    if np.isnan(probe.centre).any():
        text = f"The function itself gives NaN, in {np.isnan(probe.centre).sum()} of {probe.centre.size} outputs."
        for step in probe.trace.steps.values():
            if any(isinstance(y, Tensor) and np.isnan(host(y)).any() for y in step.results):
                return f"{text}\n{labelled('First NaN', f'in the result of {step.op.name}, {step.site.quoted()}')}"
        return text
    again = probe.change("", None)
    if not np.isfinite(again).all() or size_of(again) > 100 * probe.trace.precision * size_of(probe.centre):
        return (
            "The function is not repeatable: two calls with the same inputs gave different outputs.\n"
            "minigrad's random numbers are held fixed; seed any others inside the function."
        )
    return None


def _trials(probe: Probe, forward: Subject | None) -> Iterator[tuple[Suspect, Subject, str | None]]:
    """Each op, what to check of it, and the cause if that alone tells it."""
    checking = probe.subject.conditions.checking
    for suspect in suspects(probe):
        yield suspect, suspect.alone(checking), None
    # If all the ops that backward records are right, one op's backward does not record all that it should.
    for suspect in suspects(Probe(forward, probe.settings)) if forward else ():
        yield suspect, suspect.alone(checking).gradient(None), _UNRECORDED


def _explained(probe: Probe, findings: list[Finding], forward: Subject | None, lenient: bool) -> Outcome:
    """The outcome of a survey that has found a mistake."""
    failed = [finding for finding in findings if finding.failed]
    tables, kinked = report.wrong_gradients(findings), None
    if probe.subject.conditions.framework:  # its ops are not on our tape
        return Outcome(False, [labelled("Likely cause", likely_cause(probe, failed[0])), *tables])
    nan = probe.trace.first_nan if any(np.isnan(probe.analytic[each.name]).any() for each in failed) else None
    for suspect, subject, cause in _trials(probe, forward):
        if (nan or lenient) and suspect.built_in:  # it gives NaN because of the values that it gets
            continue
        alone = Probe(subject, probe.settings)
        own = [] if np.isnan(alone.centre).any() else survey(alone)
        if culprit := next((finding for finding in own if finding.failed), None):
            cause = cause or likely_cause(alone, culprit, suspect.alone(subject.conditions.checking, opened=True))
            return Outcome(False, [_accusation(suspect, culprit, cause, probe.settings.form), *tables])
        if report.kinks(own):
            kinked = [labelled("Kink in", f"{suspect.step.op.name}, {suspect.step.site.quoted()}"), *report.kinks(own)]
    if nan:
        lines = [labelled("First NaN", f"in the backward of {nan.op.name}, {nan.site.quoted()}")]
        return Outcome(False, ["\n".join([*lines, labelled("Likely cause", NOT_FINITE.format("NaN"))]), *tables])
    if lenient:
        return Outcome(True, [], [_unchecked((each.name for each in failed), _MEANT)])
    # Two kinks can cancel, as in relu(x) - relu(-x) at 0. Then the gradient is right a little way off.
    if kinked and not any(finding.failed for finding in survey(Probe(probe.subject.nudged(), probe.settings))):
        return Outcome(True, kinked)
    lines = [labelled("At fault", "no single op: each one is right when checked alone.")]
    lines += [labelled("Tape cut", f"{what}, {site.quoted()}") for what, site in probe.trace.cuts[:3]]
    return Outcome(False, ["\n".join([*lines, labelled("Likely cause", _BYPASSED)]), *tables])


def _accusation(suspect: Suspect, finding: Finding, cause: str, form: str | None) -> str:
    name, place = suspect.method(finding.name, form)
    which = f", for its {finding.name}" if sum(suspect.node.needs) > 1 else ""
    lines = [labelled("At fault", f"{name}{which}" + (f", {place}" if place else ""))]
    if suspect.step.site != call_site():  # the line that calls gradcheck would tell nothing
        lines.append(labelled("Called from", suspect.step.site.quoted()))
    lines.append(labelled("Likely cause", cause))
    return "\n".join(lines)
