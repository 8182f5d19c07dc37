"""The states that a job never leaves, on which clients and the JobManager must agree."""

from tailrace_proto.client_pb2 import JobState

ENDED = frozenset({JobState.FINISHED, JobState.STOPPED, JobState.CANCELED, JobState.FAILED})
