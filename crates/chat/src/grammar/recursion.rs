//! Finds schemas that only an infinite value fits. llguidance compiles those, and the reply then
//! either never ends or comes to a point where no token is allowed.

use serde_json::Value;

/// A search that goes further than these gives the schema the benefit of the doubt.
const MAX_STEPS: usize = 1 << 16;
const MAX_DEPTH: usize = 128;

pub(super) fn is_endless(schema: &Value) -> bool {
    Search { root: schema, enclosing: Vec::new(), steps: 0 }.is_endless(schema)
}

struct Search<'a> {
    root: &'a Value,
    enclosing: Vec<&'a Value>,
    steps: usize,
}

impl<'a> Search<'a> {
    fn is_endless(&mut self, schema: &'a Value) -> bool {
        self.steps += 1;
        if self.steps > MAX_STEPS || self.enclosing.len() > MAX_DEPTH {
            return false;
        }
        if self.enclosing.iter().any(|&outer| std::ptr::eq(outer, schema)) {
            return true;
        }
        self.enclosing.push(schema);
        let list = |keyword| schema[keyword].as_array().map_or(&[][..], Vec::as_slice);
        let path = schema["$ref"].as_str().and_then(|path| path.strip_prefix('#'));
        let target = path.and_then(|path| self.root.pointer(path));
        let required = if schema["type"] == "object" { list("required") } else { &[] };
        let members = required.iter().filter_map(|name| schema["properties"].get(name.as_str()?));
        let has_items = schema["type"] == "array"
            && schema["minItems"].as_u64() > Some(list("prefixItems").len() as u64);
        let items = schema.get("items").filter(|_| has_items);
        let mut needed = target.into_iter().chain(list("allOf")).chain(members).chain(items);
        let is_endless = needed.any(|part| self.is_endless(part))
            || [list("anyOf"), list("oneOf")].into_iter().any(|options| {
                !options.is_empty() && options.iter().all(|option| self.is_endless(option))
            });
        self.enclosing.pop();
        is_endless
    }
}
