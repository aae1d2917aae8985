export class Refusal extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

export async function send(path, options = {}) {
  const token = sessionStorage.getItem("token");
  const headers = { ...options.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: response.statusText }));
  throw new Refusal(response.status, problem.detail);
}

export const get = async (path, signal) => (await send(path, { signal })).json();
export const post = async (path, body, headers) => (await send(path, { method: "POST", body, headers })).json();
export const remove = (path) => send(path, { method: "DELETE" });

// Null in place of one kind of refusal.
export const unless = (status, request) =>
  request.catch((error) => (error.status === status ? null : Promise.reject(error)));

// A request keeps its key until it is answered, even through a reload, so a retry makes no second job.
export async function startJob(path, request) {
  const body = JSON.stringify(request);
  const slot = `unanswered ${path} ${body}`;
  const key = sessionStorage.getItem(slot) ?? crypto.getRandomValues(new Uint32Array(4)).join("-");
  sessionStorage.setItem(slot, key);
  const job = await post(path, body, { "Idempotency-Key": key });
  sessionStorage.removeItem(slot);
  location.hash = `#/jobs/${job.id}`;
}

// EventSource cannot send a token, so the stream is read by hand.
export async function* events(path, signal) {
  const response = await send(path, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const messages = (rest + read.value).split("\n\n");
    rest = messages.pop();
    for (const message of messages) {
      if (message.startsWith("data: ")) yield JSON.parse(message.slice("data: ".length));
    }
  }
}
