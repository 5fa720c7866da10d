from concurrent.futures import ThreadPoolExecutor

import kombu

from project import filesystem_broker
from tests.harness import wait_until

MESSAGES = 1000


def test_racing_consumers_get_each_message_once_and_in_order(tmp_path):
    settings = filesystem_broker.celery_settings(tmp_path)
    received = [[], [], []]

    def connect():
        return kombu.Connection(
            transport=settings["CELERY_BROKER_TRANSPORT"],
            transport_options=settings["CELERY_BROKER_TRANSPORT_OPTIONS"],
        )

    def consume(numbers):
        def take_one():
            if message := connection.default_channel.basic_get("numbers", no_ack=True):
                numbers.append(message.payload)
            return sum(map(len, received)) >= MESSAGES

        with connect() as connection:
            wait_until(take_one, "every message to arrive", interval=0)

    with ThreadPoolExecutor() as pool, connect() as connection:
        consumers = pool.map(consume, received)
        producer = connection.Producer()
        for number in range(MESSAGES):
            producer.publish(number, routing_key="numbers")
        list(consumers)

    assert sorted(number for numbers in received for number in numbers) == list(range(MESSAGES))
    assert all(numbers == sorted(numbers) for numbers in received)
