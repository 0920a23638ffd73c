//! Writes small ONNX models, valid or not, field by field.

/// `TensorProto.FLOAT`.
pub const FLOAT: i64 = 1;
/// `TensorProto.UINT8`.
pub const UINT8: i64 = 2;
/// `TensorProto.INT32`.
pub const INT32: i64 = 6;
/// `TensorProto.BOOL`.
pub const BOOL: i64 = 9;
/// `TensorProto.UINT64`.
pub const UINT64: i64 = 13;
/// `TensorProto.INT64`.
pub const INT64: i64 = 7;

/// A protobuf message.
#[derive(Clone, Default)]
#[must_use]
pub struct Message(Vec<u8>);

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Message {
    /// Adds an integer field.
    pub fn int(self, field: u64, value: i64) -> Self {
        self.varint(field << 3).varint(value as u64)
    }

    /// Adds a field that is a string, bytes or a message.
    pub fn bytes(self, field: u64, value: impl AsRef<[u8]>) -> Self {
        let mut message = self.varint(field << 3 | 2).varint(value.as_ref().len() as u64);
        message.0.extend(value.as_ref());
        message
    }

    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }
}

/// A `TensorProto` that has no elements yet.
pub fn tensor(name: &str, element: i64, shape: &[i64]) -> Message {
    let message = Message::default().bytes(8, name).int(2, element);
    shape.iter().fold(message, |message, &extent| message.int(1, extent))
}

/// A `GraphProto`.
#[derive(Clone, Default)]
#[must_use]
pub struct Graph(Message);

impl Graph {
    /// Adds an input. `shape` is a list of numbers and symbols, with spaces between them.
    pub fn input(self, name: &str, element: i64, shape: &str) -> Self {
        let dimension = |word: &str| match word.parse() {
            Ok(extent) => Message::default().int(1, extent),
            Err(_) => Message::default().bytes(2, word),
        };
        let shape = shape
            .split_whitespace()
            .fold(Message::default(), |all, it| all.bytes(1, dimension(it)));
        Self(self.0.bytes(11, port(name, Message::default().int(1, element).bytes(2, shape))))
    }

    /// Adds an output of floats.
    pub fn output(self, name: &str) -> Self {
        self.typed_output(name, FLOAT)
    }

    /// Adds an output of any type.
    pub fn typed_output(self, name: &str, element: i64) -> Self {
        Self(self.0.bytes(12, port(name, Message::default().int(1, element))))
    }

    /// Adds a [`tensor`].
    pub fn initializer(self, tensor: Message) -> Self {
        Self(self.0.bytes(5, tensor))
    }

    /// Adds an initializer of floats.
    pub fn floats(self, name: &str, shape: &[i64], values: impl IntoIterator<Item = f32>) -> Self {
        let bytes = Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes));
        self.initializer(tensor(name, FLOAT, shape).bytes(9, bytes))
    }

    /// Adds an initializer that is a list of integers.
    pub fn ints(self, name: &str, values: &[i64]) -> Self {
        let list = tensor(name, INT64, &[values.len() as i64]);
        self.initializer(values.iter().fold(list, |list, &value| list.int(7, value)))
    }

    /// Adds an initializer that is one integer.
    pub fn int(self, name: &str, value: i64) -> Self {
        self.initializer(tensor(name, INT64, &[]).int(7, value))
    }

    /// Adds a [`node`].
    pub fn node(self, text: &str) -> Self {
        self.node_with(text, [])
    }

    /// Adds a [`node`] with these graphs as further attributes.
    pub fn node_with<const N: usize>(self, text: &str, graphs: [(&str, Self); N]) -> Self {
        let attribute = |(name, graph): (&str, Self)| {
            Message::default().bytes(1, name).int(20, 5).bytes(6, graph.0)
        };
        Self(self.0.bytes(
            1,
            graphs.map(attribute).into_iter().fold(node(text), |node, it| node.bytes(5, it)),
        ))
    }

    /// The bytes of a model with this graph.
    pub fn model(self, opset: i64) -> Vec<u8> {
        self.model_with(opset, [])
    }

    /// The bytes of a model with this graph and these [`function`]s.
    pub fn model_with(self, opset: i64, functions: impl IntoIterator<Item = Message>) -> Vec<u8> {
        let opset = Message::default().int(2, opset);
        let model = Message::default().int(1, 10).bytes(7, self.0).bytes(8, opset);
        functions.into_iter().fold(model, |model, function| model.bytes(25, function)).0
    }
}

/// A `NodeProto`, as in `y = Concat a b axis=1`. An input that is left out is `_`. An attribute is integers with
/// commas between them, a float with a point, `@name` for an attribute of a function's call, or else a string.
pub fn node(text: &str) -> Message {
    let (outputs, call) = text.split_once(" = ").expect("a node has outputs");
    let mut words = call.split(' ');
    let node = Message::default().bytes(4, words.next().expect("a node has an operator"));
    let node = outputs.split(' ').fold(node, |node, output| node.bytes(2, output));
    words.fold(node, |node, word| match word.split_once('=') {
        None => node.bytes(1, if word == "_" { "" } else { word }),
        Some((name, value)) => node.bytes(5, attribute(name, value)),
    })
}

fn attribute(name: &str, value: &str) -> Message {
    let attribute = Message::default().bytes(1, name);
    if let Ok(numbers) = value.split(',').map(str::parse).collect::<Result<Vec<_>, _>>() {
        return numbers
            .into_iter()
            .fold(attribute.int(20, 7), |attribute, it| attribute.int(8, it));
    }
    match (value.parse::<f32>(), value.strip_prefix('@')) {
        (Ok(number), _) => attribute.int(20, 6).bytes(7, number.to_le_bytes()),
        (_, Some(reference)) => attribute.bytes(21, reference),
        _ => attribute.int(20, 3).bytes(4, value),
    }
}

/// A `FunctionProto`, whose `signature` is written as a call is.
pub fn function(signature: &str, nodes: &[&str]) -> Message {
    let (outputs, call) = signature.split_once(" = ").expect("a function has outputs");
    let mut words = call.split(' ');
    let function = Message::default().bytes(1, words.next().expect("a function has a name"));
    let function = outputs.split(' ').fold(function, |function, output| function.bytes(5, output));
    let function = words.fold(function, |function, word| match word.split_once('=') {
        None => function.bytes(4, word),
        Some((name, default)) => function.bytes(11, attribute(name, default)),
    });
    nodes.iter().fold(function, |function, text| function.bytes(7, node(text)))
}

fn port(name: &str, tensor_type: Message) -> Message {
    Message::default().bytes(1, name).bytes(2, Message::default().bytes(1, tensor_type))
}

/// `y = x · [[1, 2, 3], [4, 5, 6]]` and `z = -x`, for an `x` of any number of rows.
pub fn two_outputs() -> Vec<u8> {
    let graph =
        Graph::default().input("x", FLOAT, "n 2").floats("w", &[2, 3], [1., 2., 3., 4., 5., 6.]);
    graph.node("y = MatMul x w").node("z = Neg x").output("y").output("z").model(17)
}
