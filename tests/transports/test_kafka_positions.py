"""A coordinator that has moved or refuses, and a service that lacks some calls, played by librdkafka's mock."""

import ctypes

import pytest
from confluent_kafka import KafkaError, cimpl

from bridge.contracts import Done
from bridge.message import Message
from tests.support import hand_over, make_queue, reading
from tests.transports.test_kafka import CONTEXT, raised

OFFSET_FETCH, FIND_COORDINATOR = 9, 10


@pytest.fixture
def answering():
    """`answering(request, error, times)` gives a queue whose cluster answers so."""
    c, pointer = ctypes.CDLL(cimpl.__file__), ctypes.c_void_p
    c.rd_kafka_new.restype = c.rd_kafka_mock_cluster_new.restype = pointer
    c.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    client = pointer(c.rd_kafka_new(0, None, None, 0))
    cluster = pointer(c.rd_kafka_mock_cluster_new(client, 1))
    c.rd_kafka_mock_topic_create(cluster, b"topic", 1, 1)

    def answer(request, error, times):
        errors = (ctypes.c_int * times)(*[error] * times)
        c.rd_kafka_mock_push_request_errors_array(cluster, request, ctypes.c_size_t(times), errors)
        return make_queue(f"kafka://{c.rd_kafka_mock_cluster_bootstraps(cluster).decode()}", "topic")

    yield answer
    c.rd_kafka_mock_cluster_destroy(cluster)
    c.rd_kafka_destroy(client)


def test_a_coordinator_that_has_moved_does_not_crash_the_process(answering):
    assert answering(OFFSET_FETCH, KafkaError.NOT_COORDINATOR, 1).probe(CONTEXT) == 0


def test_a_user_with_no_group_has_an_unknown_backlog(answering):
    assert answering(FIND_COORDINATOR, KafkaError.GROUP_AUTHORIZATION_FAILED, 100).probe(CONTEXT) is None


def test_a_service_without_describe_configs_is_written_and_one_without_topic_ids_is_read_only_on_request(answering):
    queue = answering(OFFSET_FETCH, KafkaError.NO_ERROR, 0)
    assert hand_over(queue.destination(CONTEXT), [Message(b"x")]) == [Done.DELIVERED]
    assert "require_topic_id = false" in raised(lambda: queue.source(CONTEXT).open(lambda: None))
    with reading(make_queue(str(queue.url), queue.name, require_topic_id=False).source(CONTEXT)) as take:
        assert take(1)[0].message.body == b"x"
