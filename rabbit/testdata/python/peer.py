"""A Celery and a pika application for the RabbitMQ adapter's tests to talk to.

python peer.py COMMAND QUEUE prints what it saw as JSON.
"""

import json
import os
import sys

import pika

URL = os.environ["AMQP_URL"]


def celery_app(name):
    from celery import Celery
    from kombu import Exchange, Queue

    app = Celery(broker=URL)
    app.conf.update(
        task_queues=[Queue(name, Exchange(name), name, queue_arguments={"x-max-priority": 10})],
        task_default_queue=name,
        worker_enable_remote_control=False,
    )
    return app


def send_task(name):
    return celery_app(name).send_task("add", (2, 3), priority=9).id


def run_task(name):
    from celery.signals import task_postrun

    app = celery_app(name)

    @app.task(name="add", bind=True)
    def add(self, a, b):
        return {"id": self.request.id, "sum": a + b, "priority": self.request.delivery_info["priority"]}

    @task_postrun.connect(weak=False)
    def report(retval, **_):
        print(json.dumps(retval), file=sys.__stdout__, flush=True)
        os._exit(0)

    app.Worker(pool="solo", quiet=True, without_heartbeat=True, without_mingle=True, without_gossip=True).start()


def call(name):
    """Makes requests with direct reply-to and with a server-named queue."""
    channel = pika.BlockingConnection(pika.URLParameters(URL)).channel()
    replies = []

    def on_reply(_channel, _method, properties, body):
        replies.append(f"{properties.correlation_id}: {body.decode()}{(properties.headers or {}).get('mq-reply-error', '')}")
        channel.stop_consuming()

    for way in "direct", "named":
        for body in "hello", "fail":
            queue = "amq.rabbitmq.reply-to" if way == "direct" else channel.queue_declare("", exclusive=True).method.queue
            channel.basic_consume(queue, on_reply, auto_ack=True)
            channel.basic_publish("", name, body, pika.BasicProperties(reply_to=queue, correlation_id=way))
            channel.start_consuming()
    return replies


print(json.dumps({"send-task": send_task, "run-task": run_task, "call": call}[sys.argv[1]](sys.argv[2])))
