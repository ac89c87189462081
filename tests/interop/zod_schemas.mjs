// Prints a schema of each of zod's types, for each target, with a value that zod takes.
import { z } from "zod";

const uuid = "12345678-1234-4234-8234-123456789abc";
const tag = (kind) => z.object({ kind: z.literal(kind).default(kind) });
const tree = z.object({ get children() { return z.array(tree); } });
const examples = {
  string: [z.string().min(1).max(9).startsWith("a.").endsWith("$").includes("-"), "a.-$"],
  regex: [z.string().regex(/^(?=.*\d)[\w/]{2,}$/), "a/1"],
  lowercase: [z.string().lowercase(), "a"],
  email: [z.email(), "a.b@example.com"],
  html5Email: [z.email({ pattern: z.regexes.html5Email }), "a@example.com"],
  rfc5322Email: [z.email({ pattern: z.regexes.rfc5322Email }), "a@example.com"],
  uuid: [z.uuid(), uuid],
  uuidv4: [z.uuidv4(), uuid],
  guid: [z.guid(), uuid],
  url: [z.url(), "https://example.com/a?b"],
  hostname: [z.hostname(), "example.com"],
  emoji: [z.emoji(), "🐢"],
  base64: [z.base64(), "eA=="],
  base64url: [z.base64url(), "eA"],
  hex: [z.hex(), "ff"],
  hash: [z.hash("md5"), "0".repeat(32)],
  jwt: [z.jwt(), `${btoa('{"alg":"HS256"}')}.e30.x`],
  nanoid: [z.nanoid(), "a".repeat(21)],
  cuid: [z.cuid(), "c" + "a".repeat(24)],
  cuid2: [z.cuid2(), "a1"],
  ulid: [z.ulid(), "0".repeat(26)],
  xid: [z.xid(), "0".repeat(20)],
  ksuid: [z.ksuid(), "0".repeat(27)],
  ipv4: [z.ipv4(), "10.0.0.1"],
  ipv6: [z.ipv6(), "2001:db8::1"],
  cidrv4: [z.cidrv4(), "10.0.0.0/8"],
  cidrv6: [z.cidrv6(), "2001:db8::/32"],
  e164: [z.e164(), "+14155550100"],
  date: [z.iso.date(), "2024-02-29"],
  time: [z.iso.time(), "09:30"],
  datetime: [z.iso.datetime({ offset: true, local: true }), "2024-02-29T09:30:00Z"],
  duration: [z.iso.duration(), "P1DT2H"],
  template: [z.templateLiteral(["id-", z.number()]), "id-1"],
  number: [z.number().gt(0).lte(9).multipleOf(0.01), 0.07],
  int: [z.int(), -1],
  uint32: [z.uint32(), 1],
  float32: [z.float32(), 0.5],
  float64: [z.float64(), 0.5],
  boolean: [z.boolean(), true],
  null: [z.null(), null],
  any: [z.any(), [1]],
  never: [z.array(z.never()), []],
  literal: [z.literal(["x", 1]), 1],
  enum: [z.enum(["x", "y"]).nullish(), "y"],
  array: [z.array(z.int()).nonempty().readonly(), [1]],
  tuple: [z.tuple([z.string()], z.int()), ["x", 1]],
  record: [z.record(z.string().min(1), z.int()), { x: 1 }],
  enumRecord: [z.record(z.enum(["x", "y"]), z.int()), { x: 1, y: 2 }],
  partialRecord: [z.partialRecord(z.enum(["x", "y"]), z.int()), { y: 2 }],
  uuidRecord: [z.record(z.uuid(), z.int()), { [uuid]: 1 }],
  catchall: [z.object({ x: z.int() }).catchall(z.string()), { x: 1, y: "z" }],
  union: [z.union([z.int(), z.array(z.int())]), [1]],
  discriminated: [z.discriminatedUnion("kind", [tag("x"), tag("y")]), { kind: "y" }],
  intersection: [z.looseObject({ x: z.int() }).and(z.looseObject({ y: z.int() })), { x: 1, y: 2 }],
  recursive: [tree, { children: [{ children: [] }] }],
  json: [z.json(), { x: [null] }],
  file: [z.file().mime("image/png"), undefined],
};

const cases = [];
for (const [name, [type, a]] of Object.entries(examples)) {
  const object = z.object({ a: type });
  if (a !== undefined) object.parse({ a });
  for (const [target, io] of [["draft-2020-12", "input"], ["draft-7", "output"], ["draft-4", "input"]]) {
    const schema = z.toJSONSchema(object, { target, io });
    cases.push({ name: `${name} ${target}`, schema, value: a === undefined ? null : { a } });
  }
}
console.log(JSON.stringify(cases));
