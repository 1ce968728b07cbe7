"""The job and model that a state folder holds."""

from pathlib import Path

from moniqua.errors import MoniquaError
from moniqua.job.job import SETTINGS_FILE, Job
from moniqua.store.checkpoints import Checkpoints
from moniqua.store.folder import StateFolder
from moniqua.training.weights import read_weights, with_weights


def stored_job(state: StateFolder) -> Job | None:
    return Job.load(state.job) if (state.job / SETTINGS_FILE).exists() else None


def choose_job(state: StateFolder, given: Path | None, fetchable: bool) -> Job | None:
    """The job to run, or None if a peer must supply it. A folder with a checkpoint takes no other job."""
    if given:
        job = Job.load(given)
        require_own(state, job)
        return job
    try:
        if stored := stored_job(state):
            require_own(state, stored)
        return stored
    except MoniquaError as error:
        if fetchable:
            return None
        raise MoniquaError(
            f"The job kept in {state.path} is damaged: give --job, or --peers to fetch it again. {error}"
        ) from None


def require_own(state: StateFolder, job: Job) -> None:
    checkpoints = Checkpoints(state.path)
    if checkpoints.jobs() - {job.identity}:
        checkpoints.load(job.identity)  # raises, unless the other identity came from a corrupt file


def keep_job(state: StateFolder, job: Job) -> None:
    """Store the job, unless the folder holds it already."""
    try:
        stored = stored_job(state)
    except MoniquaError:
        stored = None
    if not stored or stored.identity != job.identity or stored.settings != job.settings:
        job.save(state.job)


def export_stored(path: Path | str) -> tuple[bytes, list[str]]:
    """The ONNX file of a stopped daemon's last checkpoint, and any warnings about it."""
    state = StateFolder(path)
    job, checkpoints = stored_job(state), Checkpoints(state.path)
    checkpoint = checkpoints.load(job.identity) if job else None
    if not job or not checkpoint:
        lacks = "only corrupt checkpoints" if checkpoints.damaged else "no checkpoint"
        raise MoniquaError(
            f"The daemon of {state.path} is not running, and the folder holds {lacks}. Check --state."
        )
    warnings = [f"The checkpoint {name} is corrupt; exported an earlier one." for name in checkpoints.damaged]
    if not checkpoint.metadata.finished:
        warnings.append("The job was not done, so this is the model as one node last saved it.")
    elif checkpoint.metadata.finished_alone:
        warnings.append("No peer was in reach at the end, so this model may not be the fleet's average.")
    layout, _ = read_weights(job.model, job.settings.training.freeze)
    return with_weights(job.model, layout, checkpoint.weights).SerializeToString(), warnings
