// An application that knows nothing of mq. It declares a queue, and an exchange
// with a second queue on it, all named after its argument, and prints each
// message that it is told to read. Commands come as lines of JSON; each is
// answered with one line.
'use strict';

const amqp = require('amqplib');
const readline = require('node:readline');

async function main(url, name) {
  const connection = await amqp.connect(url);
  const channel = await connection.createConfirmChannel();

  const commands = {
    // Repeating this fails if anything about a declaration has changed.
    async declare() {
      await channel.assertQueue(name, { durable: true, maxLength: 1000 });
      await channel.assertExchange(`${name}.events`, 'topic', { durable: true });
      await channel.assertQueue(`${name}.audit`, { durable: true });
      await channel.bindQueue(`${name}.audit`, `${name}.events`, 'order.#');
    },

    async send({ exchange, key, json }) {
      channel.publish(exchange, key, Buffer.from(JSON.stringify(json)), {
        contentType: 'application/json',
        persistent: true,
        timestamp: Date.now(),
        headers: { retries: 2, urgent: true, path: ['a', 1.5] },
      });
      await channel.waitForConfirms();
    },

    async read({ queue }) {
      let arrive;
      const arrival = new Promise((resolve) => { arrive = resolve; });
      await channel.prefetch(1);
      const { consumerTag } = await channel.consume(queue, arrive);
      const message = await arrival;
      await channel.cancel(consumerTag);
      channel.ack(message);
      return { key: message.fields.routingKey, json: JSON.parse(message.content), ...message.properties };
    },
  };

  for await (const line of readline.createInterface({ input: process.stdin })) {
    const command = JSON.parse(line);
    console.log(JSON.stringify((await commands[command.do](command)) ?? {}));
  }
  await connection.close();
}

main(process.env.AMQP_URL, process.argv[2]).catch((error) => {
  console.error(error);
  process.exit(1);
});
