// The sunburst and the treemap: two drawings of the tree's items.
const BOLD = 1.16; // how much wider bold text is

function drawSunburst(items, root, tooltip, onClick, goBack) {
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
      label: { show: arc >= 13, color: inkOn(item.colour), rotate: across ? "tangential" : "radial", formatter: () => fitted(item.branch.name, width, 11) },
      children: item.children.map((child) => convert(child, depth + 1)),
    };
  };
  // ECharts takes a line's height from a Chinese glyph, which not every machine has a font for.
  const centre = { text: rounded(root.value).replace(" ", "\n"), fill: themed("ink"), fontSize: 16, lineHeight: 18, fontWeight: 700, align: "center" };
  const chart = draw("sunburst", {
    tooltip,
    graphic: [{ type: "text", left: "center", top: "middle", style: centre, silent: true }],
    series: {
      data: items.map((item) => convert(item, 0)),
      levels: [{}, ...edges.slice(1).map((edge, i) => ({ r0: edges[i], r: edge }))],
      sort: null,
      nodeClick: false,
      emphasis: { focus: "none" },
      itemStyle: { borderColor: themed("card"), borderWidth: 1 },
      label: { fontSize: 11, overflow: "none" },
    },
  }, onClick);
  byId("sunburst").onclick = ({ offsetX, offsetY }) => {
    if (Math.hypot(offsetX - chart.getWidth() / 2, offsetY - chart.getHeight() / 2) < edges[0]) goBack();
  };
}

function drawTreemap(items, tooltip, onClick) {
  const area = (byId("treemap").clientWidth * byId("treemap").clientHeight) / sum(items.map((item) => item.branch.value));
  const widths = new Map();
  const convert = (item, depth) => {
    const pixels = item.branch.value * area;
    const nested = item.children.length > 1 && depth < 3 && pixels > 9000;
    const color = inkOn(item.colour), line = item.branch.line ?? "";
    const room = (widths.get(item.index) ?? Infinity) - 8, name = fitted(item.branch.name, room / (nested ? BOLD : 1), 11.5);
    const heading = `${name}  ${size(item.branch.value)}`;
    return {
      index: item.index,
      name: item.branch.name,
      value: item.branch.value,
      itemStyle: nested ? { borderColor: item.colour, borderWidth: 2, gapWidth: 1 } : { color: item.colour, borderColor: themed("card"), borderWidth: 0.5 },
      label: { show: pixels > (item.branch.remainder ? 3000 : 1100), color, formatter: ({ value }) => (name && pixels > 4000 && textWidth(size(value), 11) < room ? `${name}\n${size(value)}\n${line}`.trimEnd() : name) },
      upperLabel: { show: nested, color, height: 20, fontWeight: 600, formatter: () => (textWidth(heading, 11.5) * BOLD < room ? `${heading}  ${line}`.trimEnd() : name) },
      children: nested ? item.children.map((child) => convert(child, depth + 1)) : undefined,
    };
  };
  const paint = () => draw("treemap", {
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
  // Only the layout tells how much room each label has, so it is drawn twice.
  const laidOut = paint().getModel().getSeriesByIndex(0).getData();
  laidOut.each((i) => widths.set(laidOut.getRawDataItem(i).index, laidOut.getItemLayout(i)?.width));
  paint();
}
