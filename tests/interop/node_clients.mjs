// Calls the URL with the JavaScript clients, and prints what each made of the answer.
import { ChatOpenAI } from "@langchain/openai";
import OpenAI from "openai";

const { url, question, tool } = JSON.parse(process.argv[2]);
const client = new OpenAI({ baseURL: url, apiKey: "none", maxRetries: 0 });
const asking = { model: "m", messages: [{ role: "user", content: question }], temperature: 0, max_tokens: 40 };
const calling = { ...asking, tools: [tool], tool_choice: "required", max_tokens: 200 };

let plain = "";
for await (const chunk of await client.chat.completions.create({ ...asking, stream: true })) {
  plain += chunk.choices[0].delta.content ?? "";
}
const whole = await client.chat.completions.create(asking);
const two = await client.chat.completions.stream({ ...asking, n: 2 }).finalChatCompletion();
const called = await client.chat.completions.stream(calling).finalChatCompletion();

const chat = new ChatOpenAI({ model: "m", apiKey: "none", temperature: 0, maxTokens: 200, configuration: { baseURL: url } });
let joined;
for await (const chunk of await chat.bindTools([tool], { tool_choice: "required" }).stream(question)) {
  joined = joined ? joined.concat(chunk) : chunk;
}

console.log(JSON.stringify({
  texts: [plain, ...[...whole.choices, ...two.choices].map((choice) => choice.message.content)],
  calls: [JSON.parse(called.choices[0].message.tool_calls[0].function.arguments), joined.tool_calls[0].args],
}));
