"""Every setting of the service, declared once. Flags, variables and TOML keys derive from this."""

from collections.abc import Collection, Mapping
from hashlib import blake2b
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct, field
from msgspec.structs import asdict, replace

from streamnb.errors import SettingsError
from streamnb.events.mapping import Mapper
from streamnb.job import Job, combined
from streamnb.model.options import Options, about

TopicName = Annotated[str, Meta(pattern=r"^[A-Za-z0-9._-]{1,200}\Z")]
RoleName = Literal["learner", "scorer", "joiner", "enricher"]


class Topics(Struct, frozen=True):
    labelled: str
    events: str
    posteriors: str
    dead: str
    model: str
    control: str
    labels: str
    join: str
    enriched: str
    history: str


class Registry(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[registry]` table: how to reach a schema registry."""

    url: str | None = None
    username: str | None = None
    password: str | None = None
    cafile: str | None = None
    certfile: str | None = None
    keyfile: str | None = None

    def __repr__(self) -> str:
        return "Registry(...)"


class Settings(Job, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A job, and where and how to run it."""

    bootstrap: Annotated[str | None, about("Kafka brokers, as HOST:PORT[,HOST:PORT].")] = None
    name: Annotated[TopicName, about("The prefix of topics, groups and ids.")] = "streamnb"
    labelled_topic: Annotated[TopicName | None, about("Instead of NAME.labelled.")] = None
    events_topic: Annotated[TopicName | None, about("Instead of NAME.events.")] = None
    posteriors_topic: Annotated[TopicName | None, about("Instead of NAME.posteriors.")] = None
    dead_topic: Annotated[TopicName | None, about("Instead of NAME.dead.")] = None
    model_topic: Annotated[TopicName | None, about("Instead of NAME.model.")] = None
    control_topic: Annotated[TopicName | None, about("Instead of NAME.control.")] = None
    labels_topic: Annotated[TopicName | None, about("Instead of NAME.labels.")] = None
    join_topic: Annotated[TopicName | None, about("Instead of NAME.join.")] = None
    enriched_topic: Annotated[TopicName | None, about("Instead of NAME.enriched.")] = None
    history_topic: Annotated[TopicName | None, about("Instead of NAME.history.")] = None
    champion: Annotated[
        TopicName | None, about("The name whose events, labels and history this one shares.")
    ] = None
    partitions: Annotated[
        int, about("Partitions of the events and posteriors topics, if they must be made.", ge=1)
    ] = 4
    partition_by: Annotated[
        str | None, about("The field that keys events and labels, to run a task per partition.")
    ] = None

    role: Annotated[
        Literal["both", "all", "learner", "scorer", "enricher", "joiner"],
        about("Which roles to run: both is every one but the joiner."),
    ] = "both"
    model: Annotated[str | None, about("A model file to start from while none is stored.")] = None
    past: Annotated[bool, about("Start from the keys' past that is beside the model file.")] = True
    guarantee: Annotated[
        Literal["exactly-once", "at-least-once"], about("What the scorer promises after a crash.")
    ] = "exactly-once"
    min_labels: Annotated[int, about("Labelled events to learn before scoring.", ge=0)] = 100
    explain: Annotated[int, about("Explain each posterior by this many features.", ge=0)] = 0
    novelty: Annotated[bool, about("Add to each posterior how unusual its event is.")] = False
    exact: Annotated[bool, about("Score exactly instead of from lookup tables.")] = False
    start_from: Annotated[
        Literal["earliest", "latest"], about("Where events are read from if none is committed.")
    ] = "earliest"
    on_lost_offsets: Annotated[
        Literal["stop", "skip"], about("What to do when retention has deleted unread records.")
    ] = "stop"
    on_lost_state: Annotated[
        Literal["stop", "restart"], about("What to do when a role that has run finds no state.")
    ] = "stop"
    on_new_topic_id: Annotated[
        Literal["stop", "moved", "recreated"],
        about("What an input topic with a new id is, where its records do not show it."),
    ] = "stop"
    commit_interval: Annotated[
        float, about("Seconds for which a scorer gathers posteriors into one commit.", ge=0, le=1)
    ] = 0.05
    publish_interval: Annotated[float, about("Seconds between model versions.", ge=0)] = 1.0
    publish_budget: Annotated[
        int, about("Most bytes per second to write to the model topic.", ge=1)
    ] = 2_000_000

    label_delay: Annotated[
        str | float | None, about("How long after its event each label came, as in 3h.")
    ] = None
    state_dir: Annotated[
        str | None, about("Where pending events wait; by default a temporary file.")
    ] = None

    http: Annotated[str | None, about("HOST:PORT for HTTP, with /metrics and the probes.")] = None
    # No flag, which would show in the process list.
    http_token: Annotated[str, Meta(min_length=1)] | None = None
    log_format: Annotated[Literal["plain", "json"], about("How logs are written.")] = "plain"

    kafka: dict[str, Any] = field(default_factory=dict)
    registry: Registry = Registry()
    # Only the model options that were asked for, since a stored model decides the others.
    model_options: dict[str, Any] = field(default_factory=dict)
    job_asked: tuple[str, ...] = ()  # Likewise, the job's keys that were asked for, with dots.
    given: Job | None = None  # The job as it was before `under` laid it over a model's.
    own_job: Job | None = None  # A challenger's, before it was laid over its champion's.

    def __post_init__(self) -> None:
        unused = () if self.history else ("enriched", "history")
        topics = [it for use, it in asdict(self.topics).items() if use not in unused]
        if repeated := {topic for topic in topics if topics.count(topic) > 1}:
            raise SettingsError(f"topic {repeated.pop()!r} is set for two purposes")
        if self.champion == self.name:
            raise SettingsError(f"champion must be another name than {self.name!r}")
        super().__post_init__()
        if self.partition_by is not None:
            self._check_partition_by(self.partition_by)

    def _check_partition_by(self, key: str) -> None:
        mapping = self.mapping
        if key != mapping.id and Mapper(mapping).feature_path(key) is None:
            raise SettingsError(f"partition_by is {key!r}, which [mapping] gives as no feature")
        for name, each in self.history.expanded().features.items() if self.history else ():
            if key not in each.key:
                raise SettingsError(
                    f"with partition_by = {key!r} every history feature must be by that field, "
                    f"since a task sees only its own events; {name!r} is by {list(each.key)}"
                )
        if mapping.labels.id_from_key and key != mapping.id and not mapping.id_from_key:
            raise SettingsError(f"a label's key cannot be both its id and its {key!r}")

    def __repr__(self) -> str:
        return f"Settings(name={self.name!r}, ...)"  # The rest may hold secrets.

    @property
    def topics(self) -> Topics:
        owners = dict.fromkeys(("labelled", "events", "enriched", "history"), self.champion)
        return Topics(
            *(
                getattr(self, f"{purpose}_topic") or f"{owners.get(purpose) or self.name}.{purpose}"
                for purpose in Topics.__struct_fields__
            )
        )

    @property
    def roles(self) -> set[str]:
        if self.role not in ("both", "all"):
            return {self.role}
        extra = {"enricher": self.history is not None, "joiner": self.role == "all"}
        return {"learner", "scorer", *filter(extra.get, () if self.champion else extra)}

    @property
    def options(self) -> Options:
        return msgspec.convert(self.model_options, Options)

    def under(self, job: Mapping[str, Any] | None, learned: Collection[str] = ()) -> Self:
        """These settings for a model that carries `job`, and has `learned` those features."""
        given, asked = self._given(), self.job_asked
        if job is None:
            return replace(self, given=given, **asdict(given))
        if job.get("outdates") == self.job_digest() or not (asked or given.stored()):
            return replace(self, given=given, **combined(job, Job(), (), learned))
        return replace(self, given=given, **combined(job, given, asked, learned) | {"outdates": ""})

    def job_digest(self) -> str:
        """Tells what these settings say of the job from what others do."""
        said = msgspec.json.encode([self._given().stored(), self.job_asked])
        return blake2b(said, digest_size=8).hexdigest()

    def _given(self) -> Job:
        return self.given or Job(**{name: getattr(self, name) for name in Job.__struct_fields__})

    def group(self, role: RoleName) -> str:
        """The role's consumer group, which also starts its transactional id."""
        return f"{self.name}.{role}"
