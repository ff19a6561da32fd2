// Segments as subtitle files, as `tasks/transcript.py` writes them.

/** @param {import("./transcriber.js").Segment[]} segments @param {"srt" | "vtt"} format */
export function subtitles(segments, format) {
  const cues = segments.map(({ start, end, text }, index) => {
    const [line, times] = [text.replace(/\s+/g, " "), `${clock(start)} --> ${clock(end)}`];
    if (format === "srt") {
      return `${index + 1}\n${times.replaceAll(".", ",")}\n${line.replaceAll("-->", "→")}\n`;
    }
    return `${times}\n${line.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;")}\n`;
  });
  return (format === "vtt" ? ["WEBVTT\n", ...cues] : cues).join("\n");
}

/** As in 01:02:03.450. @param {number} seconds */
export function clock(seconds) {
  const milliseconds = Math.round(seconds * 1000);
  const hours = String(Math.floor(milliseconds / 3_600_000)).padStart(2, "0");
  return hours + new Date(milliseconds).toISOString().slice(13, 23);
}
