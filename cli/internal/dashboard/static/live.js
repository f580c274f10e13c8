// @ts-check
const pause = 1000;
const trouble = /** @type {HTMLElement} */ (document.getElementById("trouble"));
/** What each part was last given, so that one which has not changed keeps its selection and its focus. @type {Map<string, string>} */
const shown = new Map();

/**
 * The token is kept for this tab and this port. A cookie would go to every port, and so to previews.
 * @param {string} path @param {RequestInit} options @param {string | null} token @returns {Promise<string>}
 */
async function ask(path, options = {}, token = sessionStorage.getItem("token")) {
  const response = await fetch(path, { ...options, headers: { Authorization: `Bearer ${token}` } }).catch(() => null);
  if (!response) throw new Error("meshctl ui has stopped.");
  if (response.status === 401) throw new Error("Open the link that meshctl ui has printed.");
  if (!response.ok) throw new Error(await response.text());
  return response.text();
}

/** @param {Error | null} error @returns {void} */
function report(error) {
  trouble.hidden = !error;
  trouble.textContent = error?.message ?? "";
}

/** @returns {Promise<void>} */
async function refresh() {
  const board = new DOMParser().parseFromString(await ask(`board?env=${sessionStorage.getItem("env") ?? ""}`), "text/html");
  for (const part of board.body.children) {
    const old = /** @type {HTMLElement} */ (document.getElementById(part.id));
    const typing = [...old.querySelectorAll("input[name=text]")].some((input) => input === document.activeElement);
    if (shown.get(part.id) !== part.innerHTML && !typing && !old.querySelector(":active")) {
      shown.set(part.id, part.innerHTML);
      old.replaceChildren(...part.childNodes);
    }
  }
  report(null);
}

/** @returns {Promise<void>} */
async function signIn() {
  const given = new URLSearchParams(location.hash.slice(1));
  history.replaceState(null, "", "/");
  const token = given.has("ticket") ? await ask("token", { method: "POST" }, given.get("ticket")) : given.get("token");
  if (token) sessionStorage.setItem("token", token);
}

addEventListener("hashchange", () => signIn().catch(report));
addEventListener("click", (event) => {
  const env = /** @type {HTMLElement} */ (event.target).dataset.env;
  if (env) {
    sessionStorage.setItem("env", env === sessionStorage.getItem("env") ? "" : env);
    refresh().catch(report);
  }
});
addEventListener("submit", (event) => {
  event.preventDefault();
  const form = /** @type {HTMLFormElement} */ (event.target);
  ask("reply", { method: "POST", body: new FormData(form, event.submitter) }).then(
    () => form.remove(),
    (/** @type {Error} */ error) => form.append(Object.assign(document.createElement("p"), { textContent: error.message, className: "failed" })),
  );
});

await signIn().catch(report);
for (;;) {
  if (!document.hidden) await refresh().catch(report);
  await new Promise((resolve) => setTimeout(resolve, pause));
}
