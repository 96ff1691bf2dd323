// Sends one WhatsApp message with YCloud's own SDK, through `paceline pace`.
import { Configuration, WhatsappMessagesApi } from "@ycloud-cpaas/ycloud-sdk-node";

const basePath = `${process.env.PACELINE_URL ?? "http://127.0.0.1:8090"}/v2`;
const whatsapp = new WhatsappMessagesApi(new Configuration({ apiKey: process.env.YCLOUD_API_KEY, basePath }));

const message = { from: "+15550100001", to: "+15550200001", text: { body: "Hello" } };
const { data } = await whatsapp.sendDirectly({ ...message, type: "text" });
console.log(data.id, data.status);
