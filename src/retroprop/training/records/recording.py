"""Keeps one run's history up to date."""

from collections import deque
from typing import TYPE_CHECKING, Any

from retroprop.training.measures import Scoring
from retroprop.training.records.history import History
from retroprop.training.records.recorder import Recorder, by_name
from retroprop.training.records.request import Request

if TYPE_CHECKING:
    from retroprop.training.trainer import Trainer


class Recording:
    """A callback may change the net or the rows, so each new engine gets a recorder of its own."""

    def __init__(self, trainer: "Trainer", record: Any, at: Any, last: int) -> None:
        self.trainer, self._before = trainer, trainer.run.history
        self._recorder: Recorder | None = None
        self.request = Request.of(record, at, trainer.course.done, last, self._before.updates.tolist())
        if self.request:
            recorder = self._new_recorder(self.request)
            self.request.check(trainer.problem, recorder.scoring)
            self.request.check_memory(1, recorder.bytes_each(trainer.state.weights))
            trainer.course.moments = deque(self.request.moments.tolist())

    def _new_recorder(self, request: Request) -> Recorder:
        trainer = self.trainer
        problem, run = trainer.problem, trainer.run
        return Recorder(request, problem, run.engine, trainer.state, Scoring.of(problem), lambda: run.net)

    def start(self) -> None:
        if self.request:
            self.publish()
            self._before, course = self.trainer.run.history, self.trainer.course
            self._recorder = self._new_recorder(self.request)
            course.record = self._recorder.take
            course.record_if_due(self.trainer.state.weights.clone)

    def publish(self) -> None:
        if self._recorder and len(self._recorder.updates) + len(self._before.updates) > len(
            self.trainer.run.history.updates
        ):
            values = by_name({name: own[0] for name, own in self._recorder.values().items()}, self._recorder.problem)
            self.trainer.run.history = self._before.followed_by(History(self._recorder.updates, values))

    def finish(self) -> None:
        course, recorder = self.trainer.course, self._recorder
        if recorder and recorder.request.follows_the_end:
            recorded = recorder.updates or self._before.updates.tolist()
            if recorded[-1:] != [course.done]:
                recorder.take(course.done, self.trainer.state.weights.clone())
        self.publish()
