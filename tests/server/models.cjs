// Prints the schemas of some models that are written in zod.
const { z } = require("zod");

const tree = z.object({ name: z.string(), next: z.lazy(() => tree).optional() });
const models = [
  {
    text: z.string().min(1),
    whole: z.int(),
    real: z.number().positive(),
    flag: z.boolean(),
    maybe: z.string().nullish(),
  },
  { to: z.email() },
  { id: z.uuid(), short: z.nanoid(), other: z.ulid() },
  { link: z.url(), host: z.hostname() },
  { day: z.iso.date(), time: z.iso.time(), moment: z.iso.datetime() },
  { span: z.iso.duration() },
  { address: z.ipv4(), network: z.cidrv4(), data: z.base64() },
  { file: z.string().endsWith(".ts").max(6), name: z.string().startsWith("a").lowercase() },
  { password: z.string().regex(/^(?=.*[A-Z])(?=.*\d)\w{4,8}$/) },
  { titles: z.record(z.enum(["en", "fr"]), z.string()), counts: z.record(z.string(), z.int()) },
  { some: z.partialRecord(z.enum(["a", "b"]), z.boolean()), coded: z.record(z.string().regex(/^x\d$/), z.null()) },
  { pet: z.discriminatedUnion("kind", [z.object({ kind: z.literal("cat") }), z.object({ kind: z.literal("dog") })]) },
  {
    pair: z.tuple([z.int(), z.string()]),
    list: z.array(z.enum(["a", "b"])).max(3),
    either: z.union([z.int(), z.null()]),
  },
  { tree, never: z.never().optional(), step: z.int().multipleOf(5).min(0).max(50) },
];
console.log(JSON.stringify(models.map((fields) => z.toJSONSchema(z.object(fields)))));
