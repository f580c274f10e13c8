"""An agent that speaks just enough ACP to do what its prompt says, for the tests of runs."""

import json
import subprocess
import sys
import time


def send(**message: object) -> None:
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(**fields: object) -> None:
    send(method="session/update", params={"sessionId": "s", "update": fields})


def say(text: str) -> None:
    update(sessionUpdate="agent_message_chunk", content={"type": "text", "text": text})


def ask() -> str:
    options = [{"optionId": name, "name": name, "kind": kind} for name, kind in [("yes", "allow_once"), ("no", "reject_once")]]
    send(id=1, method="session/request_permission",
         params={"sessionId": "s", "options": options, "toolCall": {"toolCallId": "t", "title": "the web", "kind": "fetch"}})
    return str(json.loads(sys.stdin.readline())["result"]["outcome"].get("optionId"))


def turn(prompt: str) -> None:
    if prompt == "ask":
        say(ask())
    elif prompt == "flood":
        print("not json " * 8_000_000)
        for _ in range(20_000):
            say("x")
        huge = [{"type": "content", "content": {"type": "text", "text": "é\\\"" * 20_000_000}}]
        update(sessionUpdate="tool_call", toolCallId="t", title="cat", kind="execute", status="completed", content=huge)
        say("survived")
    else:
        say(subprocess.run(prompt.replace("\n\nAttached: ", " "), shell=True, stdout=subprocess.PIPE, text=True).stdout)


while line := sys.stdin.readline():
    request = json.loads(line)
    if request.get("method") == "session/prompt":
        turn(request["params"]["prompt"][0]["text"])
    if "id" in request:
        send(id=request["id"], result={"protocolVersion": 1, "agentCapabilities": {"loadSession": True}, "sessionId": "s", "stopReason": "end_turn"})
    if request.get("method") == "session/new" and "deaf" in sys.argv:
        open("deaf", "w").close()
        time.sleep(600)
