// Where windows end, and which of their tokens to keep. `tasks/windows.py` explains the rules.

/** @typedef {[start: number, end: number, tokens: number[]]} Piece */

const QUIET = 0.01;

/** In ticks, or null. @param {Float32Array} samples A whole window. @param {number} tick */
export function findPause(samples, tick) {
  const power = new Float64Array(samples.length / tick);
  for (let i = 0; i < samples.length; i++) power[Math.floor(i / tick)] += samples[i] ** 2;
  const quiet = (QUIET * power.reduce((a, b) => a + b)) / power.length;
  let shortest = Math.max(1, Math.floor(power.length / 100));
  let middle = null;
  for (let time = Math.floor((2 * power.length) / 3), run = 0; time < power.length; time++) {
    run = power[time] < quiet ? run + 1 : 0;
    if (run >= shortest) [middle, shortest] = [time + 1 - Math.floor(run / 2), run];
  }
  return middle;
}

/**
 * @param {number[]} tokens @param {number} firstTimestamp @param {number} length
 * @param {"last" | "pause" | "speech"} ending
 * @returns {[pieces: Piece[], advance: number]} Times are in ticks.
 */
export function splitWindow(tokens, firstTimestamp, length, ending) {
  /** @type {Piece[]} */
  const pieces = [];
  /** @type {number[]} */
  let text = [];
  let [start, isClosed] = [0, false];
  for (const token of tokens) {
    isClosed = token >= firstTimestamp && text.length > 0;
    if (token < firstTimestamp) {
      text.push(token);
      continue;
    }
    const time = Math.min(token - firstTimestamp, length);
    if (text.length) pieces.push([start, time, text]);
    [start, text] = [time, []];
  }

  const edge = Math.max(1, Math.floor(length / 30));
  if (!pieces.length && text.length) return [[[start, length, text]], length];
  if (!pieces.length) return [[], ending === "speech" ? length - edge : length];
  const lastEnd = () => pieces[pieces.length - 1][1];
  if (isClosed && (ending === "last" || (ending === "pause" && lastEnd() > length - 5 * edge))) {
    return [pieces, length];
  }
  if (ending === "speech" && pieces.length > 1 && lastEnd() > length - edge) pieces.pop();
  return [pieces, Math.max(lastEnd(), edge)];
}
