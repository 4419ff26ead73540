// The charts with axes: a batch's timeline, the ranks, and the whole run.
const GRID = { left: 8, right: 16, top: 30, bottom: 28, containLabel: true };

function runningSum(differences) {
  let total = 0;
  return differences.map((difference) => (total += difference));
}

function drawKey(id, present) {
  byId(id).replaceChildren(...LEGEND.flatMap((entry, i) => (present(i) ? [el("span", {}, swatch(i), entry.name)] : [])));
}

function drawTimeline(view) {
  const timeline = view.timeline;
  byId("timeline-section").hidden = !timeline || timeline.time.length < 2;
  if (byId("timeline-section").hidden) return;
  const times = runningSum(timeline.time).map((microseconds) => microseconds / 1000);
  const levels = timeline.series.map((series) => series && runningSum(series));
  const reserved = timeline.reserved && runningSum(timeline.reserved);
  const end = times.at(-1), width = byId("timeline").clientWidth - 90;

  const bands = [];
  timeline.phase.forEach((phase, i) => {
    if (phase !== bands.at(-1)?.phase) bands.push({ phase, from: times[i] });
    bands.at(-1).to = times[i + 1] ?? end;
  });
  const markArea = {
    z: 1,
    silent: true,
    data: bands.map(({ phase, from, to }) => [{
      xAxis: from,
      itemStyle: { color: themed("soft"), opacity: [0.02, 0.13, 0.06, 0][phase] },
      label: { show: ((to - from) / end) * width > 62, formatter: DATA.phases[phase], color: themed("soft"), opacity: 1, position: "top" },
    }, { xAxis: to }]),
  };
  const at = times[timeline.peak];
  const markPoint = {
    z: 20,
    silent: true,
    symbol: "circle",
    symbolSize: 9,
    itemStyle: { color: themed("ink"), borderColor: themed("card"), borderWidth: 2 },
    label: {
      show: true, formatter: `peak ${size(view.held)}`, color: themed("ink"), fontWeight: 700, position: "top",
      align: at > 0.9 * end ? "right" : at < 0.1 * end ? "left" : "center",
    },
    data: [{ coord: [at, view.held] }],
  };
  const steps = (level) => level.flatMap((bytes, moment) => [[times[moment], bytes], [times[moment + 1] ?? end, bytes]]);
  const stacked = (top) => times.map((_, moment) => sum(levels.slice(0, top + 1).map((level) => (level ? level[moment] : 0))));
  const series = DATA.charts.timeline.series.flatMap((template, i) => (
    levels[i] ? [{ ...template, data: steps(stacked(i)), emphasis: { disabled: true } }] : []));
  if (series.length) Object.assign(series[0], { markArea, markPoint });
  const grey = { color: themed("soft") };
  if (reserved) series.push(merge(DATA.charts.timeline.series.at(-1), { data: steps(reserved), lineStyle: grey, itemStyle: grey }));

  const formatter = ([{ dataIndex }]) => {
    const i = Math.floor(dataIndex / 2);
    const sizes = levels.map((level) => (level ? level[i] : 0));
    const note = `${DATA.phases[timeline.phase[i]]}, at ${times[i].toFixed(1)} ms`;
    const totals = reserved ? [[null, "reserved", reserved[i]], [null, "allocated", sum(sizes)]] : [[null, "total", sum(sizes)]];
    return tip(DATA.words[timeline.layer[i]] || "(top level)", note, [...totals, ...categoryRows(sizes)]);
  };
  const [slider, inside] = DATA.charts.timeline.dataZoom;
  const handles = { height: 18, bottom: 6, showDetail: false, showDataShadow: false, brushSelect: false, borderColor: themed("line"), fillerColor: `${themed("accent")}22` };
  drawKey("timeline-key", (i) => levels[i]);
  if (reserved) byId("timeline-key").append(el("span", {}, el("i", { style: `border-top-style:dashed;color:${grey.color}` }), "reserved by torch"));
  draw("timeline", {
    grid: { ...GRID, bottom: 34 },
    xAxis: axis({ min: 0, max: end, axisLabel: { showMaxLabel: false, formatter: (ms) => (end > 3000 ? `${+(ms / 1000).toFixed(3)} s` : `${+ms.toFixed(2)} ms`) } }),
    yAxis: bytesAxis(0, Math.max(view.held * 1.1, ...(reserved || []))),
    dataZoom: [{ ...slider, ...handles }, { ...inside, zoomOnMouseWheel: "ctrl", moveOnMouseWheel: false }],
    tooltip: { formatter, axisPointer: { z: 20 } },
    series,
  });
}

function drawRanks(selected, select) {
  byId("ranks-section").hidden = DATA.ranks.length < 2;
  if (DATA.ranks.length < 2) return;
  // Past a bar every few pixels, neighbouring ranks share one: that of the highest among them.
  const step = Math.ceil(DATA.ranks.length / Math.max(byId("ranks").clientWidth / 7, 16));
  const bars = [];
  for (let i = 0; i < DATA.ranks.length; i += step) {
    const group = DATA.ranks.slice(i, i + step);
    const highest = group.reduce((a, b) => (sum(b.categories) > sum(a.categories) ? b : a));
    bars.push({ ...highest, group, isSelected: group.some((each) => each.rank === selected) });
  }
  const series = DATA.charts.ranks.series.flatMap((template, i) => (bars.some((bar) => bar.categories[i])
    ? [{ ...template, data: bars.map((bar) => ({ value: bar.categories[i], itemStyle: { opacity: bar.isSelected ? 1 : 0.6 } })) }]
    : []));
  const chosen = bars.findIndex((bar) => bar.isSelected);
  if (chosen >= 0 && series.length) {
    const label = { show: true, formatter: `rank ${selected}`, position: "top", color: themed("ink"), fontWeight: 700 };
    const coord = [chosen, sum(bars[chosen].categories)];
    series[0].markPoint = { silent: true, symbol: "triangle", symbolRotate: 180, symbolSize: 9, symbolOffset: [0, -7], itemStyle: { color: themed("ink") }, label, data: [{ coord }] };
  }
  const formatter = ([{ dataIndex }]) => {
    const { rank, group, categories } = bars[dataIndex];
    const among = group.length > 1 ? `, the highest of ranks ${group[0].rank}–${group.at(-1).rank}` : "";
    const detail = DATA.views.some((view) => view.rank === rank) ? "" : " (no detail in this page)";
    return tip(`Rank ${rank}${among}`, size(sum(categories)) + detail, categoryRows(categories));
  };
  drawKey("ranks-key", (i) => bars.some((bar) => bar.categories[i]));
  draw("ranks", {
    grid: GRID,
    xAxis: axis({ name: step > 1 ? `rank (each bar is the highest of ${step})` : "rank", data: bars.map((bar) => String(bar.group[0].rank)) }),
    yAxis: bytesAxis(0, Math.max(...bars.map((bar) => sum(bar.categories)))),
    tooltip: { formatter, axisPointer: { type: "shadow" } },
    series,
  }, ({ dataIndex }) => select(bars[dataIndex].rank));
}

function drawHistory(rank) {
  const samples = DATA.histories[rank];
  byId("history-section").hidden = !samples;
  if (!samples) return;
  const meanings = ["in use by tensors", "taken from the device by torch", "all processes, as in nvidia-smi", "RAM of this process and its data workers"];
  const colours = [themed("ink"), themed("ink"), themed("soft"), themed("layer")];
  const lines = DATA.charts.history.series
    .map((template, i) => ({ template, meaning: meanings[i], color: colours[i], column: 3 + i }))
    .filter(({ column }) => samples.some((sample) => sample[column] !== null));
  byId("history-key").replaceChildren(...lines.map(({ template, meaning, color }) => (
    el("span", {}, el("i", { style: `border-top-style:${template.lineStyle.type};color:${color}` }), `${template.name}: ${meaning}`))));
  const formatter = ([{ dataIndex }]) => {
    const sample = samples[dataIndex];
    return tip(`Step ${sample[1]}`, sample[2], lines.map(({ template, column }) => [null, template.name, sample[column] ?? 0]));
  };
  draw("history", {
    grid: { ...GRID, top: 14 },
    xAxis: axis({ name: "batches, of all stages", minInterval: 1 }),
    yAxis: bytesAxis(0, Math.max(...samples.flatMap((sample) => sample.slice(3)))),
    tooltip: { formatter },
    series: lines.map(({ template, color, column }) => merge(template, {
      data: samples.map((sample) => [sample[0], sample[column]]),
      showSymbol: samples.length < 30,
      lineStyle: { color },
      itemStyle: { color },
    })),
  });
}
