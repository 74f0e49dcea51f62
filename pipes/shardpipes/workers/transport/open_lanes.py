"""Letting a new worker continue the lanes of one that was lost."""

from shardpipes.state.requests import LanePosition, Opening, Reply, Request


class OpenLanes:
    """Follows one worker's replies, to know how each of its lanes would be opened again.

    That is how a loader resumes from a state, except that the replies need not be delivered yet.
    """

    def __init__(self, *, counted: bool) -> None:
        self._counted, self._pass = counted, 0
        self._openings: dict[int, Opening] = {}  # by lane, each at its latest reply
        self._unknown: dict[int, Opening] = {}  # those that the new worker has not been sent

    def record(self, pass_number: int, request: Request, reply: Reply) -> None:
        """Note the reply to a request."""
        if pass_number != self._pass:
            self._pass, self._openings, self._unknown = pass_number, {}, {}
        if request.samples is not None:  # Such a request reads no lane.
            return
        if not reply:
            self._openings.pop(request.lane, None)
        elif (opening := request.opening or self._openings.get(request.lane)) is not None:
            number = request.number + (request.turn is not None)
            position = LanePosition(number, number if self._counted else reply[1])
            self._openings[request.lane] = opening._replace(position=position)

    def note_new_worker(self) -> None:
        """Note that later requests go to a worker that has no lane open."""
        self._unknown = dict(self._openings)

    def completed(self, pass_number: int, request: Request) -> Request:
        """Return a request to send, with an opening if the worker does not know its lane."""
        if pass_number != self._pass or request.samples is not None:
            return request
        opening = self._unknown.pop(request.lane, None)
        return request._replace(opening=request.opening or opening)
