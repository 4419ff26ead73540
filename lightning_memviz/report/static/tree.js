// The sunburst and the treemap: two drawings of one tree, which drill down together.
const treeState = { show: "all", group: "category", moment: "peak", path: [] };
const RINGS = 4;
const SMALLEST_SHARE = 0.006;

// A batch's layers as linked nodes, each with its own rows and its totals by category.
function layersOf(view) {
  if (view.layers) return view.layers;
  const zeros = () => LEGEND.map(() => 0);
  const nodes = [];
  for (let i = 0; i < view.nodes.length; i += 2) {
    const parent = nodes[view.nodes[i]], word = view.nodes[i + 1];
    const name = word < 0 ? `(${count(-word, "smaller layer")})` : DATA.words[word];
    const node = { name, parent, path: parent?.parent ? `${parent.path}.${name}` : name, children: [], rows: [], tensors: [], peak: zeros(), max: zeros() };
    parent?.children.push(node);
    nodes.push(node);
  }
  for (let i = 0; i < view.rows.length; i += 5) {
    const [index, category, word, peak, max] = view.rows.slice(i, i + 5);
    nodes[index].rows.push({ category, tensor: DATA.words[word], peak, max });
    for (let node = nodes[index]; node; node = node.parent) {
      node.peak[category] += peak;
      node.max[category] += max;
    }
  }
  for (const tensor of tensorsOf(view)) nodes[tensor.node]?.tensors.push(tensor);
  for (const index of view.compiled) nodes[index].compiled = true;
  return (view.layers = nodes[0]);
}

// A bare number says little: "blocks.3" rather than "3".
const shortName = (layer) => (/^\d+$/.test(layer.name) && layer.parent.parent ? `${layer.parent.name}.${layer.name}` : layer.name);

// A branch is what gets drawn: { name, title, sizes (by category), value, category, tensors(), open() }.
function branchOf(layer, only, moment, name = shortName(layer)) {
  const pick = (sizes) => sizes.map((bytes, i) => (only === null || i === only ? bytes : 0));
  const own = layer.rows.filter((row) => row[moment] && (only === null || row.category === only));
  const inner = layer.children.filter((child) => sum(pick(child[moment])));
  const title = layer.path || "(top level)";
  // A container with one child and nothing of its own would waste a ring.
  if (inner.length === 1 && !own.length && layer.parent) return branchOf(inner[0], only, moment, `${name}.${inner[0].name}`);

  const leaf = (label, rows, category) => {
    const sizes = LEGEND.map((_, i) => sum(rows.filter((row) => row.category === i).map((row) => row[moment])));
    const tensors = () => layer.tensors.filter((each) => rows.some((row) => row.category === each.category && row.tensor === each.name));
    const open = () => (moment === "peak" && tensors().length ? tensorBranches(tensors(), sizes, title, "(others)") : []);
    return { name: label, title: `${title} · ${label}`, sizes, value: sum(sizes), category, tensors, open };
  };
  const ownBranches = () => {
    if (only === null) {
      const present = [...new Set(own.map((row) => row.category))];
      return present.map((i) => leaf(LEGEND[i].name, own.filter((row) => row.category === i), i));
    }
    if (!inner.length && own.length === 1 && !own[0].tensor) return leaf("", own, only).open();
    return own.map((row) => leaf(row.tensor || (layer.parent ? "(own)" : "(top level)"), [row], only));
  };
  const sizes = pick(layer[moment]);
  const open = () => [...inner.map((child) => branchOf(child, only, moment)), ...ownBranches()];
  const within = (node) => [...node.tensors, ...node.children.flatMap(within)];
  const tensors = () => within(layer).filter((each) => only === null || each.category === only);
  return { name, title: title + (layer.compiled ? " (compiled)" : ""), sizes, value: sum(sizes), category: only, tensors, open };
}

// Below a root with a single child, start at that child's children.
function opened(branch) {
  const children = branch.open();
  const only = children.length === 1 && children[0].open();
  return (only?.length ? opened(children[0]) : children).sort((a, b) => b.value - a.value);
}

function rootBranch(view) {
  const layers = layersOf(view), { show, group, moment } = treeState;
  const whole = (only, name) => {
    const tensors = () => tensorsOf(view).filter((each) => only === null || each.category === only);
    return { ...branchOf(layers, only, moment), name, title: name, tensors };
  };
  const chosen = show === "all" ? null : LEGEND.findIndex((entry) => entry.name === show);
  if (group === "line") return { ...whole(chosen, chosen === null ? "All" : show), open: () => lineBranches(view, chosen) };
  if (chosen !== null) return whole(chosen, show);
  if (group === "layer") return whole(null, "All");
  return { ...whole(null, "All"), open: () => LEGEND.map((entry, i) => whole(i, entry.name)).filter((branch) => branch.value) };
}

// The children to draw: those too small to see are folded into one remainder, which can be opened in turn.
function visibleChildren(branch, whole) {
  const children = branch.remainder ? branch.open() : opened(branch);
  const least = whole * SMALLEST_SHARE;
  const shown = children.filter((child, i) => child.value >= least || (branch.value === whole && i < 24));
  const rest = children.slice(shown.length);
  if (rest.length < 2) return children;
  if (!shown.length) return [];
  const sizes = LEGEND.map((_, i) => sum(rest.map((child) => child.sizes[i])));
  const name = `${rest.length.toLocaleString("en-US")} more`;
  const title = `${count(rest.length, "smaller part")} of ${branch.title}`;
  return [...shown, { name, title, sizes, value: sum(sizes), category: branch.category, remainder: true, tensors: () => rest.flatMap((child) => child.tensors()), open: () => rest }];
}

function drawTree(view) {
  if (view.peak_bytes === null) treeState.moment = "max";
  // Lines are known only at the peak. With one category shown, the first two groupings are the same.
  const hasLines = treeState.moment === "peak" && tensorsOf(view).some((each) => each.source);
  if (treeState.group === "line" && !hasLines) treeState.group = "category";
  const isUseless = (value) => (value === "line" ? !hasLines : treeState.show !== "all" && treeState.group !== "line");
  for (const key of ["show", "group", "moment"]) {
    for (const button of byId(key).children) {
      button.setAttribute("aria-pressed", button.value === treeState[key]);
      button.disabled = (key === "group" && isUseless(button.value)) || (button.value === "peak" && view.peak_bytes === null);
    }
  }
  const trail = [rootBranch(view), ...treeState.path];
  const root = trail.at(-1);
  const goTo = (path) => {
    treeState.path = path;
    drawTree(view);
  };
  byId("crumbs").replaceChildren(...trail.flatMap((branch, i) => [
    i ? " › " : "",
    el("button", { type: "button", disabled: branch === root, onclick: () => goTo(trail.slice(1, i + 1)) }, branch.name),
  ]), ` ${size(root.value)}`);
  byId("tree-hint").textContent = `${treeState.moment === "peak"
    ? "Area is bytes held at the moment of the peak."
    : "Area is the most that each row held at any moment, so the parts add up to more than was ever held at once."
  }${root.category === null && treeState.group !== "category" ? ` A ${treeState.group} is tinted by its largest category.` : ""} Click a part to go into it, down to its tensors. “(top level)” is code outside any submodule, such as the loss.`;
  drawTensors(root);
  byId("tree-charts").hidden = !root.value;
  byId("tree-empty").hidden = !!root.value;
  if (!root.value) {
    const later = treeState.moment === "peak" && sum(branchOf(layersOf(view), root.category, "max").sizes);
    byId("tree-empty").textContent = later
      ? `Nothing of this category is held at the peak. At each row's maximum it comes to ${size(later)}.`
      : "Nothing of this category was found in this batch.";
    return;
  }

  // ECharts copies its data, so a drawn item refers to its branch by number.
  const drawn = [];
  const build = (branch, path, levels) => {
    const children = levels > 1 && !branch.remainder ? visibleChildren(branch, root.value) : [];
    const main = LEGEND[branch.category ?? categoryRows(branch.sizes)[0][0]].colour;
    const base = branch.category === null ? blend(themed("layer"), main, 0.4) : main;
    const fade = branch.category !== null && root.category === null && treeState.group === "layer" ? 0 : 0.15 * (path.length - 1);
    const colour = blend(base, themed("card"), Math.min(fade + (branch.remainder ? 0.25 : 0), 0.65));
    const item = { branch, path, colour, index: drawn.length };
    drawn.push(item);
    item.children = children.map((child) => build(child, [...path, child], levels - 1));
    return item;
  };
  const tops = visibleChildren(root, root.value);
  const items = (tops.length ? tops : [root]).map((branch) => build(branch, [branch], RINGS));
  const tooltip = {
    formatter: ({ data }) => {
      const { branch } = drawn[data?.index] || { branch: root };
      const box = tip(branch.title, `${size(branch.value)}, ${share(branch.value, trail[0].value)} of ${trail[0].name}`, categoryRows(branch.sizes));
      if (branch.line) box.append(el("code", {}, branch.line));
      return box;
    },
  };
  const onClick = ({ data }) => {
    const item = drawn[data?.index];
    if (!item) return goTo(treeState.path.slice(0, -1));
    const path = item.branch.open().length ? item.path : item.path.slice(0, -1);
    if (path.length && path[0] !== root) goTo([...treeState.path, ...path]);
  };
  drawSunburst(items, root, tooltip, onClick);
  drawTreemap(items, tooltip, onClick);
}

function drawSunburst(items, root, tooltip, onClick) {
  const depthOf = (list) => (list.length ? 1 + Math.max(...list.map((item) => depthOf(item.children))) : 0);
  const radius = Math.min(byId("sunburst").clientWidth, byId("sunburst").clientHeight) / 2;
  // The innermost ring has the least room along its arc, so it gets more across.
  const rings = depthOf(items), unit = (0.83 * radius) / (rings + 0.4);
  const edges = Array.from({ length: rings + 1 }, (_, i) => 0.16 * radius + unit * (i ? i + 0.4 : 0));
  const convert = (item, depth) => {
    // A label runs along the radius, so it needs a line's height of arc where it begins.
    const ring = edges[depth + 1] - edges[depth], angle = (2 * Math.PI * item.branch.value) / root.value;
    const arc = angle * (edges[depth] + 0.15 * ring), middle = angle * (edges[depth] + 0.5 * ring);
    const across = middle > 1.2 * ring;
    const width = across ? Math.min(middle * 0.85, ring * 1.7) : ring - 6;
    return {
      index: item.index,
      name: item.branch.name,
      value: item.branch.value,
      itemStyle: { color: item.colour },
      label: { show: arc >= 13, color: inkOn(item.colour), rotate: across ? "tangential" : "radial", width },
      children: item.children.map((child) => convert(child, depth + 1)),
    };
  };
  // ECharts takes a line's height from a Chinese glyph, which not every machine has a font for.
  const centre = { text: size(root.value).replace(" ", "\n"), fill: themed("ink"), fontSize: 16, lineHeight: 18, fontWeight: 700, align: "center" };
  draw("sunburst", {
    tooltip,
    graphic: [{ type: "text", left: "center", top: "middle", style: centre, tooltip: { show: false } }],
    series: {
      data: items.map((item) => convert(item, 0)),
      levels: [{}, ...edges.slice(1).map((edge, i) => ({ r0: edges[i], r: edge }))],
      sort: null,
      nodeClick: false,
      emphasis: { focus: "none" },
      itemStyle: { borderColor: themed("card"), borderWidth: 1 },
      label: { fontSize: 11, overflow: "truncate", ellipsis: "…", formatter: ({ name }) => name },
    },
  }, onClick);
}

function drawTreemap(items, tooltip, onClick) {
  const area = (byId("treemap").clientWidth * byId("treemap").clientHeight) / sum(items.map((item) => item.branch.value));
  const convert = (item, depth) => {
    const pixels = item.branch.value * area;
    const nested = item.children.length > 1 && depth < 3 && pixels > 9000;
    const color = inkOn(item.colour), line = item.branch.line ?? "";
    return {
      index: item.index,
      name: item.branch.name,
      value: item.branch.value,
      itemStyle: nested ? { borderColor: item.colour, borderWidth: 2, gapWidth: 1 } : { color: item.colour, borderColor: themed("card"), borderWidth: 0.5 },
      label: { show: pixels > (item.branch.remainder ? 3000 : 1100), color, formatter: ({ name, value }) => (pixels > 4000 ? `${name}\n${size(value)}\n${line}`.trimEnd() : name) },
      upperLabel: { show: nested, color, height: 20, fontWeight: 600, formatter: ({ name, value }) => (pixels > 16000 ? `${name}  ${size(value)}  ${line}` : name) },
      children: nested ? item.children.map((child) => convert(child, depth + 1)) : undefined,
    };
  };
  draw("treemap", {
    tooltip,
    series: {
      data: items.map((item) => convert(item, 0)),
      nodeClick: false,
      squareRatio: 1.3,
      levels: [{ itemStyle: { borderColor: themed("card"), gapWidth: 3 }, upperLabel: { show: false } }],
      label: { fontSize: 11, lineHeight: 14, padding: 3, distance: 0, overflow: "truncate", ellipsis: "…" },
      upperLabel: { position: "insideLeft", distance: 3, fontSize: 11.5, overflow: "truncate", ellipsis: "…" },
    },
  }, onClick);
}
