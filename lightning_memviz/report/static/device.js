// How allocated, reserved and the rest of the device add up to what nvidia-smi says.
function drawDevice(view) {
  const reserved = view?.peak_reserved_bytes ?? null;
  byId("device-section").hidden = reserved === null;
  if (reserved === null) return;
  const idle = Math.max(reserved - view.held, 0), used = reserved + (view.outside ?? 0);
  const parts = [
    { name: "allocated", bytes: view.held, colour: themed("accent"), meaning: "tensors, at the peak" },
    { name: "unused", bytes: idle, colour: blend(themed("accent"), themed("card"), 0.55), meaning: "reserved by torch, for later tensors" },
  ];
  let sentence = `${size(view.held)} allocated + ${size(idle)} unused = ${size(reserved)} reserved by torch.`;
  if (view.outside === null) {
    sentence += " What else was on the device was not measured.";
  } else {
    sentence += ` With ${size(view.outside)} outside torch, nvidia-smi shows about ${size(used)}.`;
    parts.push({ name: "outside torch", bytes: view.outside, colour: themed("layer"), meaning: "the CUDA context, NCCL and other processes" });
    if (view.capacity) parts.push({ name: "free", bytes: Math.max(view.capacity - used, 0), colour: themed("line"), meaning: `of the device's ${size(view.capacity)}` });
  }
  const whole = sum(parts.map((part) => part.bytes));
  byId("device-sum").textContent = sentence;
  drawBar("device-bar", parts.filter((part) => part.bytes));
  byId("device-parts").replaceChildren(...parts.map((part) => keyEntry(part, whole)));
}
