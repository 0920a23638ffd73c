//! Writes small ONNX models, valid or not, field by field.

/// `TensorProto.FLOAT`.
pub const FLOAT: i64 = 1;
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
        Self(self.0.bytes(12, port(name, Message::default().int(1, FLOAT))))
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

    /// Adds a node, as in `y = Concat a b axis=1`. An attribute is integers with commas between them.
    pub fn node(self, text: &str) -> Self {
        let (outputs, call) = text.split_once(" = ").expect("a node has outputs");
        let mut words = call.split(' ');
        let node = Message::default().bytes(4, words.next().expect("a node has an operator"));
        let node = outputs.split(' ').fold(node, |node, output| node.bytes(2, output));
        let add = |node: Message, word: &str| match word.split_once('=') {
            None => node.bytes(1, word),
            Some((name, list)) => {
                let numbers = list.split(',').map(|it| it.parse().expect("it is an integer"));
                let attribute = Message::default().bytes(1, name).int(20, 7);
                node.bytes(5, numbers.fold(attribute, |attribute, it| attribute.int(8, it)))
            }
        };
        Self(self.0.bytes(1, words.fold(node, add)))
    }

    /// The bytes of a model with this graph.
    pub fn model(self, opset: i64) -> Vec<u8> {
        let opset = Message::default().int(2, opset);
        Message::default().int(1, 10).bytes(7, self.0).bytes(8, opset).0
    }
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
