"""Starting a run of a job where the policy has placed it."""

from elastic.live.backends import Backend, RefusedError
from elastic.live.backends.sbatch_options import clusters_of
from elastic.live.ledger import Ledger
from elastic.live.mailbox import RESULTS, Orders
from elastic.live.records import JobRecord, Run, Setting
from elastic.sched.job import Job


def launch(
    record: JobRecord, run: Run, job: Job, ledger: Ledger, setting: Setting, backend: Backend
) -> None:
    """Add the run to the job's record and start it. If the backend refuses it, the job fails."""
    mailbox, log = ledger.new_mailbox(record), ledger.log_of(record)
    run.mark, run.log_offset = mailbox.mark, log.stat().st_size if log.exists() else 0
    if setting.is_slurm:
        run.slurm_cluster = clusters_of(record.spec)  # in case that sbatch's answer is lost
    record.runs.append(run)
    record.reason = run.reason
    mailbox.write("orders", _orders(record, run, job, ledger, backend)._asdict())
    ledger.save(record)
    try:
        backend.launch(record.spec, run, mailbox)
    except RefusedError as error:
        run.end, run.ended_s = "failed", run.launched_s
        record.ending, record.reason = "failed", f"was refused: {error}"
    ledger.save(record)


def _orders(record: JobRecord, run: Run, job: Job, ledger: Ledger, backend: Backend) -> Orders:
    spec, most = record.spec, record.max_local_batch
    if spec.profile or spec.batch:
        most = min(int(job.limits.local_range_on(run.gpus)[1]), most or 2**62)
    own = {
        "ELASTIC_JOB": spec.name,
        "ELASTIC_GPUS": str(run.gpus),
        RESULTS: str(ledger.results_of(record)),
    }
    return Orders(
        command=spec.words,
        directory=spec.directory,
        environment={"PYTHONUNBUFFERED": "1"} | spec.env | backend.environment(run) | own,
        log=str(ledger.log_of(record)),
        checkpoints=str(ledger.checkpoints_of(record)),
        gpus=run.gpus,
        nodes=run.nodes,
        is_elastic=spec.elastic,
        asked_gpus=spec.gpus,
        batch=run.batch if spec.batch else None,
        max_local_batch=most,
        has_batch_range=spec.has_batch_range,
        first_gpus=record.first_gpus,
    )
