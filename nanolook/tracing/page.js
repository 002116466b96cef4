// Draws one step of the data that page.py has written. No text is ever parsed as HTML.
"use strict";

const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);

const TREE = { column: 100, row: 26, token: 88, height: 22 }; // pixels
const MASK = { cell: 11, labels: 92, letters: 12 };
const KINDS = {
  current: "current token",
  candidate: "candidate",
  accepted: "accepted",
  emitted: "the model's next token",
  window: "computed, never accepted",
  kept: "kept K/V, not computed",
};

let textIndex = 0;
let stepIndex = 0;
const shownText = () => data.texts[textIndex];
const shownStep = () => shownText().steps[stepIndex];

// Text.

/** Control characters, and those that turn the writing around, become visible escapes. */
function escaped(text) {
  return text.replace(/[^\P{Cc}\n\t]|[\p{Bidi_Control}\p{Cs}\u2028\u2029]/gu, (character) => {
    const code = character.codePointAt(0).toString(16);
    return code.length <= 2 ? `\\x${code.padStart(2, "0")}` : `\\u${code.padStart(4, "0")}`;
  });
}

/** A part of a UTF-8 character looks like any other, so it shows its id too. */
function label(id) {
  const text = escaped(data.labels[id]);
  const spaced = text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥");
  return !text || text.includes("\ufffd") ? `${spaced}#${id}` : spaced;
}

const count = (n, one, many = `${one}s`) => `${n.toLocaleString("en")} ${n === 1 ? one : many}`;

// Elements.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of children.flat()) element.append(child);
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS($("mask").namespaceURI, tag), attributes, children);

function replace(id, ...children) {
  $(id).replaceChildren();
  fill($(id), {}, children);
}

function token(id, kind = "", attributes = {}) {
  const title = `${label(id)} (token ${id})`;
  return html("span", { class: `token ${kind}`, title, ...attributes }, label(id));
}

const kindOf = (step, node) => (node && step.path.includes(node) ? "accepted" : step.kinds[node]);
const nodeToken = (step, node) =>
  token(step.tokens[node], kindOf(step, node), { "data-node": node, tabindex: 0 });

/** The nodes that this one sees, by the same comparison as in the kernels. */
function seenBy(step, node) {
  const entered = step.enter[node];
  return [...step.tokens.keys()].filter((j) => step.enter[j] <= entered && entered < step.leave[j]);
}

// The panels.

function drawSummary(text, step) {
  const kept = step.kinds.filter((kind) => kind === "kept").length;
  const total = step.length + step.emitted.length - text.steps[0].length;
  const guesses = count(Math.max(step.path.length - 1, 0), "guess", "guesses");
  replace(
    "summary",
    `This step computed ${count(step.tokens.length - kept, "node")}`,
    kept ? `, reused the K/V of ${kept} more,` : "",
    step.path.length ? ` and accepted ${guesses}.` : " and found logits that were not finite.",
    ` It emitted ${count(step.emitted.length, "token")}, `,
    `which makes ${(total / (stepIndex + 1)).toFixed(2)} tokens/step so far.`,
  );
}

function drawText(text) {
  const cut = text.promptLeftOut ? `[${count(text.promptLeftOut, "token")} left out] ` : "";
  const spans = [html("span", { class: "prompt" }, cut + escaped(text.prompt)), escaped(text.output[0])];
  text.steps.slice(0, stepIndex + 1).forEach((step, index) => {
    step.emitted.forEach((_, i) => {
      const marks = [i < step.path.length - 1 ? "guessed" : "", index === stepIndex ? "new" : ""];
      const piece = text.output[step.length - text.promptLength + i];
      spans.push(html("span", { class: marks.join(" ") }, escaped(piece)));
    });
  });
  replace("text", spans);
  $("text").scrollTop = $("text").scrollHeight;
}

function drawWindow(step) {
  const { window: levels, nodes, predicted, ngrams } = step.lookahead;
  const row = (name, cells) =>
    html("tr", {}, html("th", {}, name), cells.map((cell) => html("td", {}, cell)));
  const rows = levels.map((tokens, level) =>
    row(
      `level ${level}`,
      tokens.map((id, j) => (j < nodes[level].length ? nodeToken(step, nodes[level][j]) : token(id))),
    ),
  );
  rows.push(row("predicted", predicted.map((id) => token(id))));
  const given = ngrams.map((ngram) => html("small", {}, escaped(ngram.map(label).join(""))));
  const why = "This column followed a wrong guess of the current token.";
  if (ngrams.length < predicted.length) given.unshift(html("small", { class: "prompt", title: why }, "(none)"));
  rows.push(row("N-gram", given));
  const none = row("So near the token limit, no column is run.", []);
  replace("window", predicted.length ? rows : [none]);
}

function drawPool(step) {
  const { entries, evicted } = step.lookahead;
  const current = step.tokens[0];
  const child = (parent, id) =>
    step.tokens.findIndex((own, j) => own === id && step.parents[j] === parent && step.kinds[j] === "candidate");
  const entryRow = ([tail, seen]) => {
    let node = 0; // it follows the entry down the tree, and is -1 once that has ended
    const tokens = tail.map((id) => {
      node = child(node, id);
      return node < 0 ? token(id) : nodeToken(step, node);
    });
    const note = `seen ${count(seen, "time")}${node < 0 ? ", not tried in full" : ""}`;
    return html("div", {}, token(current, "current"), tokens, html("small", {}, note));
  };
  const heading = entries.length ? "The N-grams that start with " : "No N-gram starts with ";
  replace(
    "pool",
    html("div", {}, html("h3", {}, heading, token(current, "current")), entries.map(entryRow)),
    html(
      "div",
      {},
      html("h3", {}, evicted.length ? "Evicted by this step's new N-grams" : "Nothing was evicted."),
      evicted.map((ngram) => html("div", {}, ngram.map((id) => token(id)))),
    ),
  );
}

/** Each node's row: a leaf takes the next free one, and a parent that of its first child. */
function treeRows(step) {
  const children = step.tokens.map(() => []);
  step.parents.forEach((parent, node) => children[parent]?.push(node));
  // The accepted path comes first, then the other candidates, and then the window by column.
  const rank = (node) => ({ accepted: 0, candidate: 1 })[kindOf(step, node)] ?? 2;
  const order = (a, b) => rank(a) - rank(b) || (rank(a) < 2 ? a - b : b - a);
  const rows = [];
  let free = 0;
  const visit = (node) => {
    rows[node] = free;
    if (node === step.path.at(-1) || !children[node].length) free++;
    children[node].sort(order).forEach(visit);
  };
  visit(0);
  return rows;
}

function drawTree(step) {
  const places = treeRows(step).map((row, node) => [step.depths[node] * TREE.column, row * TREE.row]);
  const tokens = step.tokens.map((_, node) => nodeToken(step, node));
  const edges = step.parents.map((parent, node) => [parent, kindOf(step, node)]);
  if (step.path.length) {
    places.push([step.path.length * TREE.column, 0]);
    tokens.push(token(step.emitted.at(-1), "emitted"));
    edges.push([step.path.at(-1), "accepted"]);
  }
  const middle = TREE.height / 2;
  const paths = edges.slice(1).map(([parent, kind], i) => {
    const [[x0, y0], [x1, y1]] = [places[parent], places[i + 1]];
    const bend = (x0 + TREE.token + x1) / 2;
    return svg("path", { class: kind, d: `M${x0 + TREE.token} ${y0 + middle}H${bend}V${y1 + middle}H${x1}` });
  });
  tokens.forEach((each, i) => {
    each.style.cssText = `left: ${places[i][0]}px; top: ${places[i][1]}px; width: ${TREE.token}px`;
  });
  const width = Math.max(...places.map(([x]) => x)) + TREE.token;
  const height = Math.max(...places.map(([, y]) => y)) + TREE.height;
  paths.sort((a, b) => a.matches(".accepted") - b.matches(".accepted")); // those go on top
  replace("tree", svg("svg", { width, height }, paths), tokens);
  const shown = Object.keys(KINDS).filter((kind) => tokens.some((each) => each.classList.contains(kind)));
  replace("legend", shown.map((kind) => html("span", { class: `token ${kind}`, style: "max-width: none" }, KINDS[kind])));
}

function drawMask(step) {
  const { cell, labels, letters } = MASK;
  const width = labels + (step.tokens.length + 2) * cell;
  const square = (column, y, columns = 1) =>
    `M${labels + column * cell} ${y}h${columns * cell - 1}v${cell - 1}h${1 - columns * cell}z`;
  const rows = step.tokens.map((id, node) => {
    const y = node * cell;
    const name = [...label(id)].slice(0, letters).join("");
    return svg(
      "g",
      { "data-node": node, class: kindOf(step, node) },
      svg("rect", { y, width, height: cell }),
      svg("text", { x: labels - 4, y: y + cell - 2, "text-anchor": "end", "font-size": cell - 1 }, name),
      svg("path", { class: "text-column", d: square(0, y, 2) }),
      svg("path", { d: seenBy(step, node).map((j) => square(2 + j, y)).join("") }),
    );
  });
  fill($("mask"), { width, height: step.tokens.length * cell }, []);
  replace("mask", rows);
}

/** What a sliding window, StreamingLLM or a layout hides, on top of the tree's own mask. */
function maskLimits() {
  const limits = data.rules.flatMap(({ nodiag, reach, sink }) => {
    const sinks = sink ? `, and the first ${count(sink, "token")}` : "";
    const near = `a node sees only ${count(reach ?? 0, "token")} back${sinks}`;
    return [nodiag && "a node does not see itself", reach !== null && near].filter(Boolean);
  });
  return [...new Set(limits)].map((limit) => {
    const isEverywhere = limits.filter((each) => each === limit).length === data.rules.length;
    return `In ${isEverywhere ? "all" : "some"} layers, ${limit}.`;
  });
}

/** Shows what a node sees, in every panel. With null, it shows everything again. */
function point(node) {
  const step = shownStep();
  const seen = new Set(node === null ? step.tokens.keys() : seenBy(step, node));
  for (const element of document.querySelectorAll("[data-node]")) {
    element.classList.toggle("unseen", !seen.has(Number(element.dataset.node)));
    element.classList.toggle("pointed", Number(element.dataset.node) === node);
  }
  if (node === null) {
    replace("sees", "The arrow keys step through the text. Point at a node to see what it attends to.");
    return;
  }
  const cached = `the text's first ${count(step.length - 1, "token")}`;
  const isLimited = data.rules.some((rule) => rule.nodiag || rule.reach !== null);
  const sees = isLimited ? "sees, within the limits noted under the mask," : "sees";
  const verb = step.kinds[node] === "kept" ? "has K/V from an earlier step. It follows" : sees;
  const tokens = [...seen].map((j) => token(step.tokens[j], kindOf(step, j)));
  replace("sees", `Node ${node} ${verb} ${cached}, and then `, tokens);
}

// Moving through the steps.

function show(text, index) {
  const clamp = (value, length) => Math.min(Math.max(Math.trunc(value) || 0, 0), length - 1);
  textIndex = clamp(text, data.texts.length);
  const { steps } = shownText();
  stepIndex = clamp(index, steps.length);
  const step = shownStep();
  $("texts").selectedIndex = textIndex;
  $("slider").max = steps.length - 1;
  $("slider").value = stepIndex;
  replace("counter", `step ${step.number} of ${steps.at(-1).number}`);
  drawSummary(shownText(), step);
  drawText(shownText());
  for (const section of document.querySelectorAll(".lookahead")) section.hidden = !step.lookahead;
  if (step.lookahead) {
    drawWindow(step);
    drawPool(step);
  }
  drawTree(step);
  drawMask(step);
  point(null);
}

function onKey(event) {
  const moves = { ArrowLeft: stepIndex - 1, ArrowRight: stepIndex + 1, Home: 0, End: Infinity };
  if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  show(textIndex, moves[event.key]);
}

function onPoint(event) {
  const element = event.target.closest("[data-node]");
  if (element || document.querySelector(".pointed")) point(element ? Number(element.dataset.node) : null);
}

function start() {
  replace("drafter", escaped(data.drafter));
  $("left-out").hidden = !data.leftOut && data.texts.length > 0;
  const leftOut = `To keep this page small, the run's last ${count(data.leftOut, "step is", "steps are")} left out.`;
  replace("left-out", data.leftOut ? leftOut : "There was no decode step.");
  if (!data.texts.length) {
    document.querySelectorAll("select, nav, main").forEach((each) => (each.hidden = true));
    return;
  }
  const name = (text) => `Prompt ${text.index + 1}: ${[...escaped(text.output.join(""))].slice(0, 24).join("")}`;
  replace("texts", data.texts.map((text) => html("option", {}, name(text))));
  $("texts").hidden = data.texts.length === 1;
  const about = "Each row is a node. It sees the cached text, in grey, and the nodes of its filled columns.";
  replace("mask-notes", [about, ...maskLimits()].join(" "));

  $("texts").onchange = () => show($("texts").selectedIndex, 0);
  $("slider").oninput = () => show(textIndex, $("slider").valueAsNumber);
  $("back").onclick = () => show(textIndex, stepIndex - 1);
  $("forward").onclick = () => show(textIndex, stepIndex + 1);
  document.addEventListener("keydown", onKey);
  document.addEventListener("mouseover", onPoint);
  document.addEventListener("focusin", onPoint);
  show(0, 0);
}

start();
