// The page that transcribes a file or the microphone.

import { find, loadWithProgress, make, showError, showName } from "./page.js";
import { clock, subtitles } from "./subtitles.js";
import { Transcriber } from "./transcriber.js";

const sources = find("fieldset", "sources");
const stop = find("button", "stop");
const language = find("select", "language");
const player = find("audio", "player");
const bar = find("progress", "heard");
const status = find("p", "status");
const list = find("ol", "segments");
const saves = find("div", "saves");
const languageNames = new Intl.DisplayNames(["en"], { type: "language" });

/** What is on show. @type {{ name: string, segments: import("./transcriber.js").Segment[] }} */
let shown = { name: "", segments: [] };

/** Does one thing at a time, with a button that stops it. @param {string} label @param {(stopped: AbortSignal) => Promise<void>} work */
async function stoppable(label, work) {
  const controller = new AbortController();
  stop.onclick = () => controller.abort();
  stop.textContent = label;
  [sources.hidden, stop.hidden] = [true, false];
  showError();
  try {
    await work(controller.signal);
  } catch (error) {
    status.textContent = controller.signal.aborted ? "Stopped" : "";
    if (!controller.signal.aborted) showError(error);
  }
  [sources.hidden, stop.hidden, bar.hidden] = [false, true, true];
  saves.hidden = !shown.segments.length;
}

/** @param {Transcriber} transcriber @param {File} file */
function transcribe(transcriber, file) {
  return stoppable("Stop", async (signal) => {
    shown = { name: file.name.replace(/\.\w+$/, ""), segments: [] };
    list.replaceChildren();
    URL.revokeObjectURL(player.src);
    player.src = URL.createObjectURL(file);
    [player.hidden, saves.hidden, bar.hidden, bar.value] = [true, true, false, 0];
    status.textContent = "Transcribing";
    const transcript = await transcriber.transcribe(file, {
      language: language.value || null,
      signal,
      onProgress(segments, share) {
        shown.segments.push(...segments);
        list.append(...segments.map(line));
        [player.hidden, bar.value] = [false, share];
      },
    });
    const summary = () => `${brief(transcript.duration)} of ${languageNames.of(transcript.language ?? "en")}`;
    status.textContent = transcript.text ? summary() : "No speech was heard";
  });
}

/** @param {Transcriber} transcriber */
async function record(transcriber) {
  /** @type {Blob[]} */
  const chunks = [];
  await stoppable("Finish and transcribe", async (signal) => {
    const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((cause) => {
      throw new Error("the microphone is absent or not allowed; allow it, or choose a file", { cause });
    });
    try {
      signal.throwIfAborted();
      const recorder = new MediaRecorder(stream);
      recorder.ondataavailable = ({ data }) => chunks.push(data);
      signal.onabort = () => recorder.stop();
      recorder.start();
      status.textContent = "Recording";
      await new Promise((resolve) => recorder.addEventListener("stop", resolve));
    } finally {
      for (const track of stream.getTracks()) track.stop();
    }
  });
  if (chunks.length) await transcribe(transcriber, new File(chunks, "recording", { type: chunks[0].type }));
}

/** @param {import("./transcriber.js").Segment} segment */
function line({ start, text }) {
  const button = make("button", { type: "button", title: "Play from here" }, brief(start));
  button.onclick = () => {
    player.currentTime = start;
    player.play().catch(showError);
  };
  return make("li", {}, button, make("p", { dir: "auto" }, text));
}

/** As in 2:03. @param {number} seconds */
function brief(seconds) {
  return clock(seconds)
    .slice(0, -4)
    .replace(/^00:0?/, "");
}

/** @param {string} format */
function save(format) {
  const lines = shown.segments.map(({ text }) => `${text}\n`).join("");
  const text = format === "srt" || format === "vtt" ? subtitles(shown.segments, format) : lines;
  const link = make("a", {
    href: URL.createObjectURL(new Blob([text])),
    download: `${shown.name}.${format}`,
  });
  link.click();
  URL.revokeObjectURL(link.href);
}

for (const button of saves.querySelectorAll("button")) button.onclick = () => save(button.value);
document.ondragover = document.ondrop = (event) => event.preventDefault();

try {
  const transcriber = await Transcriber.load(loadWithProgress());
  showName(transcriber.settings.name);
  const options = transcriber.languages.map((code) => new Option(languageNames.of(code), code));
  language.append(...options.sort((a, b) => a.text.localeCompare(b.text)));
  language.hidden = options.length === 1;

  const picker = find("input", "file");
  /** @param {FileList | null | undefined} files */
  const take = (files) => files?.[0] && !sources.hidden && transcribe(transcriber, files[0]);
  find("button", "open").onclick = () => picker.click();
  picker.onchange = () => {
    take(picker.files);
    picker.value = "";
  };
  document.addEventListener("drop", (event) => take(event.dataTransfer?.files));
  find("button", "record").onclick = () => record(transcriber);
  sources.disabled = false;
} catch (error) {
  showError(error);
}
