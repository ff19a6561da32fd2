// The chat page. What the model or the user writes is never read as HTML.

import { Assistant } from "./assistant.js";
import { showMarkdown } from "./markdown.js";
import { find, loadWithProgress, make, showError, showName } from "./page.js";

const scroller = find("main", "scroller");
const log = find("div", "messages");
const field = find("textarea", "message");
const composer = find("form", "composer");
const send = find("button", "send");
const stop = find("button", "stop");
const restart = find("button", "restart");
const suggestions = find("div", "suggestions");

/** @type {import("./assistant.js").Message[]} */
let messages = [];
/** Ends the reply that is being written. @type {AbortController | undefined} */
let writing;

/** @param {AbortController} [controller] */
function setWriting(controller) {
  writing = controller;
  send.hidden = restart.disabled = Boolean(writing);
  stop.hidden = !writing;
  stop.disabled = false;
}

/** Follows the end of the log through a change, unless the reader has scrolled away. @param {() => void} change */
function following(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

/** @param {number} count @param {number} seconds Since the first token, whose time is the prompt's. */
function describeSpeed(count, seconds) {
  if (count < 2) return count ? "1 token" : "No reply";
  return `${count} tokens · ${((count - 1) / seconds).toFixed(1)} tokens/s`;
}

/** @param {Assistant} assistant @param {string} content */
async function ask(assistant, content) {
  const typed = make("p", { className: "text", dir: "auto" }, content);
  const question = make("article", { className: "user" }, typed);
  const summary = make("summary", {});
  const thoughts = make("p", { dir: "auto" });
  const thinking = make("details", { hidden: "hidden" }, summary, thoughts);
  const text = make("div", { className: "text" });
  const note = make("p", { className: "quiet" });
  const answer = make("article", { className: "assistant", ariaBusy: "true" }, thinking, text, note);
  const asked = [...messages, { role: "user", content }];
  const controller = new AbortController();
  setWriting(controller);
  showError();
  log.append(question, answer);
  scroller.scrollTop = scroller.scrollHeight;
  let latest = { reasoning: "", content: "" };
  let frame = 0;
  const draw = () => {
    cancelAnimationFrame(frame);
    frame = 0;
    following(() => {
      thinking.hidden = !latest.reasoning;
      summary.textContent = writing && !latest.content ? "Thinking…" : "Thoughts";
      thoughts.textContent = latest.reasoning;
      showMarkdown(text, latest.content);
    });
  };
  try {
    let started = 0;
    let speed = "No reply";
    for await (const reply of assistant.reply(asked, { signal: controller.signal })) {
      started ||= performance.now();
      speed = describeSpeed(reply.tokens.length, (performance.now() - started) / 1000);
      latest = reply;
      frame ||= requestAnimationFrame(draw); // A GPU writes faster than a screen draws.
      following(() => {
        note.textContent = reply.finishReason === "length" ? `${speed} · reached the length limit` : speed;
      });
    }
    if (controller.signal.aborted) note.textContent = `${speed} · stopped`;
    if (latest.content) messages = [...asked, { role: "assistant", content: latest.content }];
  } catch (error) {
    question.remove();
    answer.remove();
    field.value ||= content;
    showError(error);
  } finally {
    answer.ariaBusy = "false";
    setWriting();
    draw();
  }
}

/** @param {Assistant} assistant */
function start(assistant) {
  showName(assistant.settings.name);
  if (assistant.settings.template === null) field.placeholder = "Write a text for the model to continue";
  else suggestions.hidden = false;

  composer.addEventListener("submit", () => {
    const content = field.value.trim();
    if (!content || writing) return;
    field.value = "";
    ask(assistant, content);
  });
  for (const button of suggestions.children) {
    button.addEventListener("click", () => ask(assistant, button.textContent ?? ""));
  }
  send.disabled = restart.disabled = false;
}

composer.addEventListener("submit", (event) => event.preventDefault());
field.addEventListener("keydown", (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter starts a new line.
  const isPhone = matchMedia("(pointer: coarse)").matches;
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || isPhone) return;
  event.preventDefault();
  composer.requestSubmit();
});
stop.addEventListener("click", () => {
  writing?.abort();
  stop.disabled = true;
});
restart.addEventListener("click", () => {
  messages = [];
  log.replaceChildren();
  showError();
  field.focus();
});

Assistant.load(loadWithProgress()).then(start).catch(showError);
