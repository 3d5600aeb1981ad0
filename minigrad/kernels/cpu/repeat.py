"""The job that runs other jobs again and again, while their arrays move on by a fixed step."""

import struct
from collections.abc import Sequence

from ...runtime import threads
from ...runtime.host_jobs import HostJob
from ...runtime.jobs import Jobs, in_place
from .routines import Processor, Routine, Word, compiled


class _Plan(bytes):
    jobs: Sequence[object]  # their code is freed when nothing holds it


def _job(ir: Routine) -> None:
    plan, args, part = ir.parameters(3)
    count, jobs, most, share = ir.words(plan, 4)
    report = ir.stack(most * 8 + 16)
    ir.put(report, "i64 0")
    own = report + 16
    with ir.range(0, count) as iteration:
        following = [(plan + 32).value]
        with ir.range(0, jobs, 1, following):
            job = Word(ir, following[0])
            code, chunks, is_shared, places, size = ir.words(job, 5)
            chunks = ir.choose(ir.words(report, 1)[0] < 1, chunks, 0)  # nothing runs after a check has failed
            with ir.range(0, places) as index:
                position, offset, step, apart = ir.words(job + 40 + index * 32, 4)
                start = ir.choose(position < 0, 0, ir.words(args + position.at_least(0) * 8, 1)[0])
                ir.put(own + index * 8, (start + offset + iteration * step + part * apart).value)
            inner = job + 40 + places * 32
            with ir.when(is_shared > 0):
                ir.call(share, code, inner, own, chunks)
            with ir.range(0, ir.choose(is_shared > 0, 0, chunks)) as chunk:
                ir.call(code, inner, own, chunk)
            following[0] = (inner + size).value
    with ir.when(ir.words(report, 1)[0] > 0):
        ir.put(args - 16, ir.get(report, "i128"))


def repeat(
    launch: Jobs,
    arrays: Sequence[tuple[int, int, int, int]],
    numbers: Sequence[float],
    count: int,
    parts: int,
    apart: Sequence[int],
) -> Jobs:
    """`launch`, which takes arrays and then numbers, `count` times for each of some independent parts.

    An array is given by its position, its offset, and the bytes from one iteration to the next and between the parts.
    The parts of the first scratch arrays lie so many bytes `apart`. Each part has the others to itself.
    """
    jobs, taken = [job for job in launch.jobs if isinstance(job, HostJob)], 1 + max(x[0] for x in arrays)
    given = [struct.pack("q" if at in launch.words else "d", x) for at, x in enumerate(numbers, len(arrays))]
    places = [*arrays, *((-1, *struct.unpack("q", x), 0, 0) for x in given)]
    private = launch.scratch[len(apart) :]
    scratch = [*launch.scratch[: len(apart)], *(x.like((parts, x.size)) for x in private)]
    places += [(position, 0, 0, size) for position, size in enumerate([*apart, *(x.nbytes for x in private)], taken)][
        ::-1
    ]
    most, helpers = max((len(job.places) for job in jobs), default=0), 0
    words = [struct.pack("3qQ", count, len(jobs), most, threads.native().share)]
    for job in jobs:
        is_shared = parts == 1 and not job.brief
        helpers = max(helpers, is_shared * (job.chunks - 1))
        words.append(struct.pack("Q4q", job.code, job.chunks, is_shared, len(job.places), len(job.plan)))
        words += [
            struct.pack("4q", places[at][0], places[at][1] + offset, *places[at][2:]) for at, offset in job.places
        ]
        words.append(job.plan)
    plan = _Plan(b"".join(words))
    plan.jobs = jobs
    own = *in_place(taken), *((~index, 0) for index in range(len(launch.scratch)))
    code, checks = compiled(_job, Processor.this()), any(job.checks for job in jobs)
    return Jobs([HostJob(code, plan, parts, parts == 1, helpers, places=own, checks=checks)], scratch)
