// Run by test_other_clients.py, in a folder that has the npm SDK.
import assert from "node:assert/strict";
import { Sandbox, Template, waitForFile } from "e2b";

const requestTimeoutMs = 240_000;
const template = Template().fromImage("minimal").setStartCmd("echo up > mark", waitForFile("mark"));
await Template.build(template, "from-npm");
assert.ok(await Template.exists("from-npm"));

const box = await Sandbox.create("from-npm", { timeoutMs: 900_000, requestTimeoutMs });
try {
  await box.files.write("a/b", "text");
  assert.equal((await box.commands.run("cat mark a/b")).stdout, "up\ntext");
  await assert.rejects(box.commands.run("exit 3"), { exitCode: 3 });

  let changes = 0;
  const watches = [];
  for (let n = 0; n < 200; n++) {
    watches.push(await box.files.watchDir("a", () => changes++, { timeoutMs: 0 }));
  }
  assert.equal((await box.commands.run("echo past the cap; rm a/b")).stdout, "past the cap\n");
  while (changes < 200) await new Promise((resolve) => setTimeout(resolve, 100));
  await Promise.all(watches.map((watch) => watch.stop()));

  await box.pause();
  await box.connect({ requestTimeoutMs });
  assert.equal(await box.files.read("mark"), "up\n");
  const running = await box.commands.run("sleep 999", { background: true });
  await box.kill();
  await assert.rejects(running.wait(), /ended before the stream completed/);
} finally {
  await box.kill();
}
console.log("done");
process.exit();
