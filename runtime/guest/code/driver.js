// @ts-check
// Runs cells in one global scope: source on descriptor 3, a CodeResult on descriptor 4.
(() => {
  const fs = require("node:fs");
  const inspector = require("node:inspector");
  const net = require("node:net");
  const readline = require("node:readline");
  const util = require("node:util");

  /** @typedef {{name: string, message: string, traceback: string}} Failure */
  /** @typedef {{value?: string, error?: Failure}} Result */

  const maxText = 1 << 20;
  /** @type {(value: unknown) => string} */
  const text = (value) => Buffer.from(String(value).slice(0, maxText)).toString();

  // The inspector's REPL mode allows top-level await, and declaring a name again.
  const session = new inspector.Session();
  session.connect();
  const post = util.promisify(session.post.bind(session));

  /**
   * The value comes in an array, so that a promise is not awaited on the way.
   * @type {(remote: inspector.Runtime.RemoteObject) => Promise<[unknown]>}
   */
  async function toValue(remote) {
    const key = Symbol.for("meshd.value");
    const { result } = await post("Runtime.evaluate", { expression: "globalThis", objectGroup: "cell" });
    await post("Runtime.callFunctionOn", {
      objectId: result.objectId,
      functionDeclaration: "function (value) { this[Symbol.for('meshd.value')] = value }",
      arguments: [remote],
    });
    const value = Reflect.get(globalThis, key);
    Reflect.deleteProperty(globalThis, key);
    return [value];
  }

  /** @type {(error: unknown) => Failure} */
  function describe(error) {
    if (!util.types.isNativeError(error)) {
      return { name: "Error", message: text(util.inspect(error)), traceback: "" };
    }
    const frames = String(error.stack).split("\n").filter((line) => !/^\s+at .*(node:|\[eval\])/.test(line));
    return { name: text(error.name), message: text(error.message), traceback: text(frames.join("\n")) };
  }

  let cells = 0;
  /** @type {(source: string) => Promise<Result>} */
  async function run(source) {
    const expression = `${source}\n//# sourceURL=cell-${++cells}`;
    try {
      const { result, exceptionDetails } = await post("Runtime.evaluate", { expression, replMode: true, objectGroup: "cell" });
      const [value] = await toValue(exceptionDetails?.exception ?? result);
      if (exceptionDetails) throw value;
      const settled = await value;
      return settled === undefined ? {} : { value: text(util.inspect(settled, { depth: 4 })) };
    } catch (error) {
      return { error: describe(error) };
    } finally {
      await post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
    }
  }

  // An error in a timer that a cell left behind must not cost the state.
  process.on("uncaughtException", (error) => console.error(error));
  readline.createInterface({ input: new net.Socket({ fd: 3, writable: false }) }).on("line", async (line) => {
    fs.writeFileSync(4, JSON.stringify(await run(JSON.parse(line))) + "\n");
  });
})();
