// A turn is one run: a message with its answer, or a follow-up. Text enters the page only as `textContent`.

const [chat, customer, input, problem, error] = ["chat", "customer", "text", "problem", "error"].map((id) =>
  document.getElementById(id),
);
const turns = new Map();
let stream = null;
let unsent = null;

function element(tag, className, textContent = "", onclick = null) {
  return Object.assign(document.createElement(tag), { className, textContent, onclick });
}

// `crypto.randomUUID` exists only under HTTPS and on localhost.
const randomId = () =>
  [...crypto.getRandomValues(new Uint8Array(16))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

async function api(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${path}`, body ? post : {});
  const reply = await response.json().catch(() => null);
  if (!response.ok) throw new Error(typeof reply?.detail === "string" ? reply.detail : "That did not work.");
  return reply;
}

/** Posts, and shows the turn as it is afterwards. Returns whether that worked. */
async function act(path, body) {
  error.textContent = "";
  try {
    const turn = await api(path, body);
    // A turn that is on the page already is kept up to date by its stream.
    if (!turns.has(turn.id)) show(turn);
    return true;
  } catch (failure) {
    error.textContent = failure.message;
    return false;
  }
}

const answer = (turn, text) => act(`turns/${turn.id}/answer`, { question: turn.question.id, text });
const asking = () => [...turns.values()].find((turn) => turn.question);

function show(turn) {
  const { article, draft } = turns.get(turn.id) ?? {
    article: chat.appendChild(element("article", "")),
    draft: element("p", "desk draft"),
  };
  turns.set(turn.id, { ...turn, article, draft });

  const buttons = element("div", "buttons");
  for (const choice of turn.question?.choices ?? []) {
    buttons.append(element("button", "choice", choice, () => answer(turn, choice)));
  }
  if (turn.waiting) buttons.append(element("button", "cancel", "Never mind", () => act(`turns/${turn.id}/cancel`, {})));
  const lines = turn.lines.map(([speaker, text]) => element("p", speaker, text));
  if (!turn.done && !turn.question) lines.push(draft);
  article.replaceChildren(...lines, element("p", "note", turn.note), buttons);

  const question = asking()?.question;
  input.disabled = Boolean(question?.choices);
  input.placeholder = input.disabled ? "Choose an answer above" : question ? "Write your answer" : "Write a message";
  follow();
}

/** Streams the oldest unfinished turn. The later ones wait for it anyway. */
function follow() {
  const turn = [...turns.values()].find((turn) => !turn.done);
  if (turn && stream?.turnId === turn.id && stream.readyState !== EventSource.CLOSED) return;
  stream?.close();
  if (!turn) return;
  stream = Object.assign(new EventSource(`api/turns/${turn.id}/events`), { turnId: turn.id });
  // Each connection gives the text from its start, also after a reload or a break.
  stream.addEventListener("open", () => (turn.draft.textContent = ""));
  stream.addEventListener("reset", () => (turn.draft.textContent = ""));
  stream.addEventListener("text", (event) => (turn.draft.textContent += JSON.parse(event.data)));
  stream.addEventListener("turn", (event) => show(JSON.parse(event.data)));
}

/** Loads the conversation, and then whatever joins it: a follow-up, or a message from another tab. */
async function poll() {
  try {
    const conversation = await api("turns");
    problem.textContent = conversation.problem;
    const added = conversation.turns.filter((id) => !turns.has(id));
    for (const turn of await Promise.all(added.map((id) => api(`turns/${id}`)))) {
      if (!turns.has(turn.id)) show(turn);
    }
    follow();
  } catch (failure) {
    problem.textContent = failure.message;
  }
  setTimeout(poll, 3000);
}

document.querySelector("form").onsubmit = async (event) => {
  event.preventDefault();
  const text = input.value.trim();
  if (!text) return;
  // A message keeps its id until it is accepted, so sending it again cannot start a second run.
  if (unsent?.text !== text) unsent = { id: randomId(), text };
  input.value = "";
  chat.parentElement.scrollTop = 0;
  if (await (asking() ? answer(asking(), text) : act("turns", unsent))) unsent = null;
  else input.value ||= text;
};

// This cookie stands in for a login; see `current_customer` in app.py.
const signIn = () => (document.cookie = `customer=${customer.value}; SameSite=Strict`);
customer.value = document.cookie.match(/(?:^|; )customer=(ada|grace)/)?.[1] ?? "ada";
customer.onchange = () => {
  signIn();
  location.reload();
};
signIn();
poll();
