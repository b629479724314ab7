"use strict";

const EXAMPLE = `Seen for diabetes follow-up. HbA1c is 8.9%, up from 7.6%. She missed two visits because she has no car. She lost her job last month and is now sleeping at a shelter. Foot exam is normal. She is married. Her sister is very supportive and helps with meals.

Plan: increase metformin and refer to social work.`;
const HUES = new Map([
  ["employment", 215], ["housing", 28], ["parent", 275], ["relationship", 330], ["support", 135], ["transportation", 185],
]);

const $ = (id) => document.getElementById(id);

// Text enters the page only as text nodes.
function element(tag, category, adverse, text) {
  if (!HUES.has(category)) HUES.set(category, (HUES.size * 137) % 360);
  const made = document.createElement(tag);
  made.style.setProperty("--hue", HUES.get(category));
  made.classList.toggle("adverse", Boolean(adverse));
  made.append(text);
  return made;
}

function chip(category, adverse, label) {
  const made = element("span", category, adverse, "");
  made.classList.add("chip");
  made.dataset.label = label; // drawn by the style sheet, so that copying gives the note alone
  return made;
}

function show(text, findings) {
  const characters = Array.from(text); // offsets count code points, and strings count UTF-16 units
  const parts = new DocumentFragment();
  let at = 0;
  for (const [start, tags] of Map.groupBy(findings, (finding) => finding.start)) {
    const lead = tags.find((tag) => tag.adverse) ?? tags[0];
    parts.append(
      characters.slice(at, start).join(""),
      element("mark", lead.category, lead.adverse, characters.slice(start, lead.end).join("")),
    );
    for (const { category, attribute, adverse, score } of tags) {
      const tag = chip(category, adverse, `${category}${attribute ? `: ${attribute}` : ""}${adverse ? " ▲ adverse" : ""}`);
      tag.title = `Score ${score.toFixed(2)}`;
      parts.append(tag);
    }
    at = lead.end;
  }
  parts.append(characters.slice(at).join(""));
  $("marked").replaceChildren(parts);
  $("marked").hidden = false;
  const categories = [...Map.groupBy(findings, (finding) => finding.category)];
  $("legend").replaceChildren(...categories.map(([name, some]) => chip(name, false, `${name} ${some.length}`)));
  const adverse = findings.filter((finding) => finding.adverse).length;
  const count = `${findings.length || "No"} finding${findings.length === 1 ? "" : "s"}`;
  say(adverse ? `${count}, ${adverse} adverse.` : `${count}.`);
}

function say(message, failed = false) {
  $("status").textContent = message;
  $("status").classList.toggle("failed", failed);
}

async function score(text) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const response = await fetch("v1/score", { method: "POST", headers, body: JSON.stringify({ notes: [{ text }] }) });
  if (response.status === 401) {
    $("key-row").hidden = false;
    $("key").focus();
    throw new Error("Enter this server's API key.");
  }
  const body = await response.json().catch(() => ({})); // Serve's proxy refuses in plain text
  if (!response.ok) throw new Error(body.detail ?? `${response.status} ${response.statusText}.`);
  $("model").textContent = `Model ${body.model}.`;
  return body.results[0].findings;
}

$("form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const text = $("note").value;
  $("find").disabled = $("example").disabled = $("marked").hidden = true;
  $("legend").replaceChildren();
  say("Scoring…");
  try {
    show(text, await score(text));
  } catch (error) {
    say(`The note was not scored. ${error.message}`, true);
  } finally {
    $("find").disabled = $("example").disabled = false;
  }
});

$("example").addEventListener("click", () => {
  $("note").value = EXAMPLE;
  $("form").requestSubmit();
});
