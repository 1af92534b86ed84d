// node detect.mjs MODEL.onnx IMAGE
import { InferenceSession, Tensor } from "onnxruntime-node";
import sharp from "sharp";

const [model, path] = process.argv.slice(2);
const session = await InferenceSession.create(model);
const pixels = sharp(path).autoOrient().removeAlpha().toColourspace("srgb").raw();
const { data, info } = await pixels.toBuffer({ resolveWithObject: true });
const image = new Tensor("uint8", data, [info.height, info.width, 3]);
const { boxes, scores, class_ids } = await session.run({ image });
for (const [i, score] of scores.data.entries()) {
  const box = Array.from(boxes.data.subarray(4 * i, 4 * i + 4), (edge) => edge.toFixed());
  console.log(String(class_ids.data[i]), score.toFixed(2), ...box);
}
