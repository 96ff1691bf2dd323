// BullMQ's side of the queue benchmark: `node bullmq.mjs REDIS_PORT UPSTREAM_PORT MESSAGES` prints adds and
// deliveries a second. 64 producers, then one worker with a concurrency of 64 that POSTs each job.
import http from "node:http";
import process from "node:process";
import { Queue, Worker } from "bullmq";

const [redisPort, upstreamPort, total] = process.argv.slice(2).map(Number);
const connection = { host: "127.0.0.1", port: redisPort };
const agent = new http.Agent({ keepAlive: true });

/** @param {() => Promise<unknown>} work @returns {Promise<number>} */
async function rateOf(work) {
  const began = process.hrtime.bigint();
  await work();
  return (total * 1e9) / Number(process.hrtime.bigint() - began);
}

/** @param {import("bullmq").Job} job @returns {Promise<void>} */
function post(job) {
  return new Promise((resolve, reject) => {
    const options = { agent, host: "127.0.0.1", port: upstreamPort, method: "POST", path: "/send" };
    const request = http.request(options, (response) => response.resume().on("end", resolve));
    request.on("error", reject).end(JSON.stringify(job.data));
  });
}

const queue = new Queue("messages", { connection });
await queue.waitUntilReady();
let added = 0;
const produce = async () => {
  while (added < total) {
    const number = added++;
    const text = { body: "x".repeat(400) };
    await queue.add("send", { from: `+1555${number % 1000}`, to: `+1556${number}`, externalId: `m${number}`, text });
  }
};
const adds = await rateOf(() => Promise.all(Array.from({ length: 64 }, produce)));

let completed = 0;
const worker = new Worker("messages", post, { connection, concurrency: 64 });
const deliveries = await rateOf(
  () => new Promise((resolve) => worker.on("completed", () => ++completed === total && resolve(undefined))),
);
process.stdout.write(`${adds} ${deliveries}`, () => process.exit(0));
