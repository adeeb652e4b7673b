// The GPUs: a fault, a line for each, a target's part of them, and an incident's.

import { html } from "./dom.js";
import { visible, withCommands } from "./words.js";

// As in the daemon's own sentences.
const gigabytes = (size) => `${(size / 1e9).toFixed(1)} GB`;
const holds = (who, size) => (size === null ? `${who} uses it` : `${who} holds ${gigabytes(size)}`);
const faultWords = (faults) => withCommands([...new Set(faults.map(({ detail }) => detail))].join("; "));

function line(gpu, faulty, users) {
  const { memory_used_bytes: used, memory_total_bytes: total, temperature_c: heat, busy_share: busy } = gpu;
  const figures = [
    used !== null && total && `${gigabytes(used)} of ${gigabytes(total)} used`,
    heat !== null && `${Math.round(heat)}\u00a0°C`,
    busy != null && `${Math.round(busy * 100)}% busy`,
  ].filter(Boolean).join(", ");
  return html("p", { class: "gpu", "data-key": gpu.id },
    html("b", {}, visible(`GPU ${gpu.id}`)), " ", visible(gpu.name), " ",
    faulty && html("b", { class: "faulty" }, "✕\u00a0faulty "),
    html("span", { class: "dim" }, visible([figures, ...users].filter(Boolean).join("; "))));
}

export const gpuNotice = ({ gpu_faults: faults, gpu_advice: advice }) =>
  faults.length && html("p", { class: "notice bad", "data-key": "gpu" },
    html("b", {}, "GPU fault:"), " ", faultWords(faults), "\n", html("b", {}, "Next step: "), withCommands(advice));

export const gpuLines = ({ gpus, targets }) =>
  gpus.map((gpu) => line(gpu, gpu.faults.length, Object.entries(targets).flatMap(([name, target]) =>
    target.gpus.filter((use) => use.gpu === gpu.id).map((use) => holds(name, use.memory_bytes)))));

export const gpuUses = ({ gpus }) =>
  gpus.length && gpus.map(({ gpu, memory_bytes: size }) => html("p", {}, size === null ? gpu : `${gigabytes(size)} of ${gpu}`));

export const incidentFault = (gpus) => gpus?.reading.faults.length && html("b", { class: "faulty" }, faultWords(gpus.reading.faults));

function holder({ name, pid, unit, container, memory_bytes: size }) {
  const where = [`pid ${pid}`, container ? `container ${container.slice(0, 12)}` : unit].filter(Boolean).join(", ");
  return html("p", { class: "holder" }, visible(holds(`${name || "a process"} (${where})`, size)));
}

export function incidentGpus({ reading, used }) {
  const lines = reading.gpus.map((gpu) => [
    line(gpu, reading.faults.some((fault) => !fault.gpu || fault.gpu === gpu.id),
      used.filter((use) => use.gpu === gpu.id).map((use) => holds("this server", use.memory_bytes))),
    gpu.processes?.map(holder),
  ]);
  return (reading.problem || lines.length) && [reading.problem && html("p", {}, withCommands(reading.problem)), lines];
}
