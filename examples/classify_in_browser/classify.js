import { load } from "./model/rushlight.js";

const SIDE = 224;
const status = document.querySelector("#status");
const picker = document.querySelector("input");
const canvas = document.querySelector("canvas").getContext("2d", { alpha: false, willReadFrequently: true });

/** The picture's middle square, as RGBA bytes. */
async function pixelsOf(file) {
  const picture = await createImageBitmap(file);
  const side = Math.min(picture.width, picture.height);
  const [left, top] = [(picture.width - side) / 2, (picture.height - side) / 2];
  canvas.reset();
  canvas.imageSmoothingQuality = "high";
  canvas.drawImage(picture, left, top, side, side, 0, 0, SIDE, SIDE);
  return { data: canvas.getImageData(0, 0, SIDE, SIDE).data, shape: [SIDE, SIDE, 4] };
}

function row(label, chance) {
  const item = document.createElement("li");
  const bar = Object.assign(document.createElement("progress"), { value: chance });
  item.append(`${(100 * chance).toFixed(1)}% ${label}`, bar);
  return item;
}

async function classify(program, labels, file) {
  const pixels = await pixelsOf(file);
  status.textContent = "Looking";
  const started = performance.now();
  const [{ data: chances }] = await program.run([pixels]);
  status.textContent = `It took ${Math.round(performance.now() - started)} ms.`;
  const best = [...chances.keys()].sort((a, b) => chances[b] - chances[a]).slice(0, 5);
  document.querySelector("ol").replaceChildren(...best.map((index) => row(labels[index], chances[index])));
}

function showError(error) {
  status.textContent = error.message;
}

async function start() {
  const labels = await (await fetch("labels.json")).json();
  const program = await load("model/", {
    onProgress({ bytes, totalBytes }) {
      status.textContent = `Loading the model: ${Math.round((100 * bytes) / totalBytes)}%`;
    },
  });
  picker.addEventListener("change", () => {
    if (picker.files.length) classify(program, labels, picker.files[0]).catch(showError);
  });
  picker.disabled = false;
  status.textContent = "Choose a picture. It stays on this device.";
}

start().catch(showError);
