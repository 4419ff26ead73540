// The Memory tab: a run selector above that run's report.
export async function render() {
  document.documentElement.style.height = "100%";
  document.body.style.cssText = "margin:0;height:100%;display:flex;flex-direction:column;font:14px system-ui,sans-serif";

  const select = document.createElement("select");
  const label = document.createElement("label");
  label.append("Run ", select);
  const reload = document.createElement("button");
  reload.textContent = "Reload";
  const note = document.createElement("span");
  const bar = document.createElement("div");
  bar.style.cssText = "display:flex;gap:12px;align-items:center;padding:8px 16px;background:#eceff3;color:#1b2330";
  bar.append(label, reload, note);

  const frame = document.createElement("iframe");
  frame.title = "Memory report";
  frame.setAttribute("sandbox", "allow-scripts");
  frame.style.cssText = "flex:1;border:0;width:100%";
  document.body.append(bar, frame);

  const show = () => (frame.src = `./report?run=${encodeURIComponent(select.value)}`);
  async function refresh() {
    const chosen = select.value;
    const runs = await (await fetch("./runs")).json();
    select.replaceChildren(...runs.map((run) => new Option(run, run, false, run === chosen)));
    note.textContent = runs.length ? "" : "No run has a memory report yet. Add MemoryVizCallback to the Trainer.";
    if (runs.length) show();
  }
  select.addEventListener("change", show);
  reload.addEventListener("click", refresh);
  await refresh();
}
