// The page of a bundle that is not an LLM: calls any method with values typed in, and shows what comes back.

import { find, loadWithProgress, make, showError } from "./page.js";

/** @import { Input, Literal, Port, Program, Tensor } from "./rushlight.js" */

const SHOWN_VALUES = 24;

/** @param {string} text */
function parseNumbers(text) {
  const words = text.match(/[^\s,[\]]+/g) ?? [];
  const wrong = words.find((word) => Number.isNaN(Number(word)));
  if (wrong) throw new Error(`"${wrong}" is not a number`);
  return words.map(Number);
}

/** An input's fields, and a function that reads them. @param {Port} port @param {number} position */
function inputFields({ dtype, largest }, position) {
  const shape = make("input", { value: largest.join(", ") });
  const values = make("input", { value: dtype.includes("float") ? "0.5, -1, 2" : "0" });
  const element = make(
    "fieldset",
    {},
    make("legend", {}, `Input ${position}: ${dtype}`),
    make("label", { className: "quiet" }, "Shape", shape),
    make("label", { className: "quiet" }, "Values, repeated to fill it", values),
  );
  /** @returns {Input} */
  const read = () => {
    const [sizes, pattern] = [parseNumbers(shape.value), parseNumbers(values.value)];
    if (sizes.length !== largest.length || sizes.some((size, axis) => size < 0 || size > largest[axis])) {
      throw new Error(`input ${position} must have a shape within [${largest.join(", ")}]`);
    }
    const length = sizes.reduce((count, size) => count * size, dtype.includes("complex") ? 2 : 1);
    return { shape: sizes, data: Array.from({ length }, (_, index) => pattern[index % pattern.length]) };
  };
  return { element, read };
}

/** @param {Tensor | Literal} output @param {number} position */
function outputSection(output, position) {
  if (output === null || typeof output !== "object" || Array.isArray(output)) {
    return [make("h2", {}, `Output ${position}`), make("pre", {}, String(output))];
  }
  const shown = [...output.data.slice(0, SHOWN_VALUES)].map((x) => Number(Number(x).toPrecision(10)));
  const text = shown.map((x) => (Number.isInteger(x) ? x : x.toPrecision(5))).join(", ");
  return [
    make("h2", {}, `Output ${position}: [${output.shape.join(", ")}]`),
    make("pre", {}, output.data.length > SHOWN_VALUES ? `${text}, …` : text),
  ];
}

/** @param {Program} program */
function showForm(program) {
  const [form, names, run] = [find("form", "call"), find("select", "method"), find("button", "run")];
  const outputs = find("div", "outputs");
  /** @type {ReturnType<typeof inputFields>[]} */
  let fields = [];
  const showInputs = () => {
    fields = program.loadMethod(names.value).inputs.map(inputFields);
    find("div", "inputs").replaceChildren(...fields.map(({ element }) => element));
  };
  const call = async () => {
    const method = program.loadMethod(names.value);
    const inputs = fields.map(({ read }) => read());
    const started = performance.now();
    const results = await method.execute(inputs);
    const summary = `${(performance.now() - started).toFixed(1)} ms, ${method.lastRun.dispatches.length} dispatches`;
    outputs.append(...results.flatMap(outputSection), make("p", { className: "quiet" }, summary));
  };
  /** @param {() => unknown} action */
  const attempt = async (action) => {
    showError();
    outputs.replaceChildren();
    run.disabled = true;
    await Promise.resolve().then(action).catch(showError);
    run.disabled = false;
  };

  names.append(...program.methodNames.map((name) => new Option(name, name, false, name === "forward")));
  names.addEventListener("change", showInputs);
  find("button", "reset").addEventListener("click", () => attempt(() => program.reset()));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    attempt(call);
  });
  showInputs();
  form.hidden = false;
}

loadWithProgress().then(showForm).catch(showError);
