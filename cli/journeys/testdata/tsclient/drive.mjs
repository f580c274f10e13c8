// @ts-check
// Drives every tool of `meshctl mcp` with the official TypeScript SDK, as an agent would.
import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";

const client = new Client({ name: "drive", version: "1" });
const env = { MESHD_STATE_DIR: process.env.MESHD_STATE_DIR ?? "" };
await client.connect(new StdioClientTransport({ command: process.argv[2], args: ["mcp"], env }));
const unused = new Set((await client.listTools()).tools.map((tool) => tool.name));
const total = unused.size;

/** @type {(name: string, args: Record<string, unknown>, expected: RegExp) => Promise<string>} */
async function call(name, args, expected) {
  const result = await client.callTool({ name, arguments: args });
  const [{ text }] = /** @type {{text: string}[]} */ (result.content);
  assert.ok(!result.isError, `${name}: ${text}`);
  assert.match(text, expected, `${name} answered:\n${text}`);
  unused.delete(name);
  return text;
}

/** @type {(text: string, name: string) => string} */
const field = (text, name) => text.match(new RegExp(`^${name}: (.*)$`, "m"))?.[1] ?? assert.fail(text);

await call("reload_config", {}, /^Configuration reloaded/);
await call("profiles_list", {}, /standard .* envs=\d+\/100 .*\(default\)/);
const id = field(await call("env_create", { name: "typescript" }, /^env_id: .*\nname: typescript\ndescription: \nstate: running\nendpoint: /), "env_id");
await call("env_update", { description: "a queue" }, /description: a queue/);
await call("list_environments", {}, /\(typescript\) {2}state=running {2}tier=standard {2}node=rack {2}description="a queue"/);
await call("env_status", { environment: id }, /\ntier: standard\nendpoint: .*\ncreated: .*\nlast_active: /);
await call("env_lease", {}, /personal/);

// Compute in a Python REPL.
await call("shell_exec", { command: "python3", interactive: true }, /^status: awaiting_input\n[^]*>>>\nprompt_type: interactive\ninput_wait: true/);
await call("shell_provide_input", { input: "sum(range(101))" }, /\n5050\n>>>/);
await call("shell_provide_input", { input: "import time; time.sleep(600)", timeout_ms: 300 }, /^status: running\n[^]*input_wait: false/);
await call("shell_interrupt", {}, /^status: awaiting_input\n[^]*KeyboardInterrupt/);
await call("shell_send_raw", { input: "\u0004" }, /^status: completed\n[^]*exit_code: 0/);

// A small C project with a bug, and its test.
await call("file_write", { path: "ring/ring.c", create_dirs: true, content: "#define SIZE 3\nint next(int i) {\n  return i + 1;\n}\n" }, /^written /);
await call("file_write", { path: "ring/Makefile", content: "test: check\n\t./check\ncheck: check.c ring.c\n\t$(CC) -Wall -o $@ $^\n" }, /^written /);
writeFileSync("check.c", '#include <assert.h>\n#include <stdio.h>\nint next(int);\nint main(void) { assert(next(3) == 0); puts("passed"); }\n');
await call("file_upload", { local_path: "check.c", remote_path: "check.c" }, /^uploaded .* → \/home\/dev\/check.c \(\d+ bytes\), sha256: /);
await call("file_move", { source: "check.c", destination: "ring/" }, /^moved /);
await call("shell_exec", { command: "make test", cwd: "ring" }, /Assertion[^]*exit_code: 2/);
await call("file_grep", { pattern: "return i", path: "ring" }, /ring.c:3: {2}return i \+ 1;/);

// Fix it in vim.
await call("shell_exec", { command: "vim ring/ring.c", interactive: true }, /^status: awaiting_input\n#define SIZE 3\n/);
await call("shell_resize", { columns: 80, rows: 24 }, /^resized: 80x24$/);
await call("shell_send_raw", { input: "3Gfic$(i + 1) % SIZE;" }, /return \(i \+ 1\) % SIZE;[^]*-- INSERT --/);
await call("shell_send_raw", { input: "\u001b:wq\r" }, /^status: completed\n[^]*exit_code: 0/);
await call("file_edit", { path: "ring/ring.c", old_string: "SIZE 3", new_string: "SIZE 4" }, /1 replaced/);
await call("file_read", { path: "ring/ring.c" }, /^#define SIZE 4\nint next\(int i\) {\n {2}return \(i \+ 1\) % SIZE;\n}\n$/);

const build = field(await call("shell_exec", { command: "make -C ring test", run_in_background: true }, /^task_id: \w+$/), "task_id");
await call("shell_task_output", { task_id: build, wait_ms: 40000 }, /^status: completed\n[^]*\npassed\n[^]*exit_code: 0$/);
await call("file_list", { path: "ring" }, /\ncheck {2}\d+ bytes {2}0755\n/);
await call("file_download", { remote_path: "ring/ring.c", local_path: "ring.c" }, /^downloaded .* \(\d+ bytes, sha256: /);
assert.match(readFileSync("ring.c", "utf8"), /% SIZE/);

const server = field(await call("shell_exec", { command: "python3 -m http.server", run_in_background: true }, /^task_id/), "task_id");
await call("port_expose", { port: 8000 }, /^port 8000 exposed: http:\/\/8000\.\w+\.localhost:\d+\/\nopens for: this machine only$/);
await call("port_list", {}, /^port 8000: http:/);
await call("port_unexpose", { port: 8000 }, /^port 8000 unexposed$/);
await call("shell_list", {}, /background {2}running {2}member=alice {2}command="python3 -m http.server"/);
await call("shell_task_stop", { task_id: server }, /^task stopped$/);
await call("code_run", { language: "javascript", code: "6 * 7" }, /result: 42/);
await call("env_checkpoint", { name: "green" }, /^checkpoint: green$/);
await call("file_move", { source: "ring", destination: "gone" }, /^moved /);
await call("env_diff", { since: "green", stat: true }, /ring => gone/);
await call("env_fork", { name: "typescript-fork", checkpoint: "green" }, /name: typescript-fork\n[^]*state: running/);
await call("shell_exec", { command: "ring/check", environment: "typescript-fork" }, /passed/);
await call("env_checkpoint", { action: "restore", name: "green" }, /^restored: green\nundo: restore before-restore-/);
await call("env_checkpoint", { action: "list" }, /^before-restore-.* undo\ngreen .* named$/);
await call("shell_exec", { command: "ring/check" }, /passed/);
// An agent that asks once, and answers.
await call("agent_providers", {}, /^claude {2}installed=false {2}logged_in=false {2}install="npm install -g /);
await call("file_write", { path: "/tmp/acp.py", content: readFileSync(new URL("../acp.py", import.meta.url), "utf8") }, /^written /);
const asks = { prompt: "ask", acp_command: "python3 /tmp/acp.py", cwd: "ring" };
const run = field(await call("agent_run", asks, /^run_id: .*\nconversation_id: /), "run_id");
await call("agent_output", { run_id: run, wait_ms: 40000 }, /^status: waiting\n.*\napproval: use the web/);
await call("agent_list", { state: "waiting", environment: id }, /status=waiting {2}environment=typescript/);
await call("agent_reply", { run_id: run, decision: "allow" }, /^status: /);
await call("agent_output", { run_id: run, wait_ms: 40000, cursor: 0 }, /^status: succeeded\n[^]*\ntext: yes/);
await call("agent_cancel", { run_id: field(await call("agent_run", asks, /^run_id/), "run_id") }, /^status: cancelled$/);
await call("env_stats", {}, /^=== disk ===\n[^]*=== memory ===\n.* of 4.0 GiB[^]*=== cpu ===[^]*=== processes ===/);
await call("env_cold_reset", { reason: "to see it work" }, /^env_id: .*\nstate: running\nendpoint: .*\nrecovery: /);
await call("env_wake", {}, /state: running/);
await call("env_delete", { environment: "typescript" }, /state: deleted/);

assert.deepEqual([...unused], []);
await client.close();
console.log(`drove ${total} tools`);
