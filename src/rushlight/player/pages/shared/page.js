// What every page does: load the bundle beside it, and show progress and errors.

import { load } from "./rushlight.js";

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {string} id
 */
export function find(tag, id) {
  return /** @type {HTMLElementTagNameMap[Tag]} */ (document.querySelector(`${tag}#${id}`));
}

/**
 * Strings among the children become text, never markup.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Record<string, string>} properties @param {(Node | string)[]} children
 */
export function make(tag, properties, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, properties);
  element.append(...children);
  return element;
}

/** @param {unknown} [error] Without one, the last is cleared. */
export function showError(error) {
  const notice = find("p", "error");
  const message = error instanceof Error ? error.message : String(error ?? "");
  notice.textContent = `${message.charAt(0).toUpperCase()}${message.slice(1)}`;
  notice.hidden = !message;
}

/** As the page's title and its heading. @param {string} name */
export function showName(name) {
  document.title = find("h1", "name").textContent = name;
}

export async function loadWithProgress() {
  const panel = find("div", "loading");
  /** @param {import("./rushlight.js").Progress} progress */
  const onProgress = ({ bytes, totalBytes, pipelines, totalPipelines }) => {
    const downloading = bytes < totalBytes;
    find("progress", "progress").value = downloading ? bytes / totalBytes : pipelines / (totalPipelines || 1);
    find("p", "stage").textContent = downloading
      ? `Loading weights: ${(bytes / 1e6).toFixed(0)} of ${Math.ceil(totalBytes / 1e6)} MB`
      : `Compiling kernels: ${pipelines} of ${totalPipelines}`;
  };
  try {
    const program = await load(new URL(".", import.meta.url), { onProgress });
    const processor = program.profile === "software" ? "CPU" : "GPU";
    find("p", "where").textContent = `Runs on this device's ${processor}`;
    return program;
  } finally {
    panel.hidden = true;
  }
}

/** One of the bundle's own files. @param {string} name */
export async function fetchJson(name) {
  try {
    return await (await fetch(new URL(name, import.meta.url), { cache: "no-cache" })).json();
  } catch (cause) {
    throw new Error(`cannot read ${name}; reload the page, or upload the bundle's whole folder`, { cause });
  }
}
