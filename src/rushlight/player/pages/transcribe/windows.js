// Which of a window's tokens to keep, and where the next starts. `tasks/windows.py` explains the rules.

/** @typedef {[start: number, end: number, tokens: number[]]} Piece */

/**
 * @param {number[]} tokens @param {number} firstTimestamp @param {number} length @param {boolean} isLast
 * @returns {[pieces: Piece[], advance: number]} Times are in ticks.
 */
export function splitWindow(tokens, firstTimestamp, length, isLast) {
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
  if (!pieces.length)
    return text.length ? [[[start, length, text]], length] : [[], isLast ? length : length - edge];
  if (isLast && isClosed) return [pieces, length];
  const lastEnd = () => pieces[pieces.length - 1][1];
  if (!isLast && pieces.length > 1 && lastEnd() > length - edge) pieces.pop();
  return [pieces, Math.max(lastEnd(), edge)];
}
