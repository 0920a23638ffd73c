//! The `serve` example, through a socket on the loopback interface.

#[path = "../../../../onnx/examples/serve/service.rs"]
mod example;

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use gpulanes::Token;
use gpulanes_onnx::Model;
use gpulanes_tests::onnx::two_outputs;
use gpulanes_tests::{Fixture, Gate, on_every_device, wait_until};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::oneshot;

use self::example::{Limits, serve};

on_every_device!(it_answers_refuses_and_stops);

const ROW: &str = r#"{"x": {"shape": [1, 2], "data": [1, 2]}}"#;

fn send(address: SocketAddr, line: &str, headers: &str, body: &str) -> TcpStream {
    let (mut stream, len) = (TcpStream::connect(address).unwrap(), body.len());
    let usual =
        format!("connection: close\r\ncontent-type: application/json\r\ncontent-length: {len}");
    let request = format!("{line} HTTP/1.1\r\nhost: test\r\n{headers}{usual}\r\n\r\n{body}");
    stream.write_all(request.as_bytes()).unwrap();
    stream
}

fn answer(mut stream: TcpStream) -> (u16, Value) {
    let mut text = String::new();
    // A server that has not read the whole body may reset the connection after its answer.
    _ = stream.read_to_string(&mut text);
    (
        text[9..12].parse().unwrap(),
        serde_json::from_str(text.split_once("\r\n\r\n").unwrap().1).unwrap(),
    )
}

fn it_answers_refuses_and_stops(fixture: &Fixture) {
    let (rt, token) = (fixture.with_lanes(2), Token::new());
    let model = Model::builder().parse(&rt, two_outputs()).unwrap();
    let executor = tokio::runtime::Runtime::new().unwrap();
    let listener = executor.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let (address, (stop, stopped)) = (listener.local_addr().unwrap(), oneshot::channel());
    let limits = Limits { deadline: Duration::from_secs(200), body_bytes: 1000, requests: 1 };
    let stopped = async { stopped.await.unwrap_or(()) };
    let server = executor.spawn(serve(listener, (rt.reading(&token), model), limits, stopped));
    let run = |headers: &str, body: &str| answer(send(address, "POST /run", headers, body));
    let expect = |(status, body): (u16, Value), expected, words: &str| {
        assert!(status == expected && body["error"].to_string().contains(words), "{status} {body}");
    };

    let y = json!({"shape": [1, 3], "data": [9.0, 12.0, 15.0]});
    assert_eq!(run("", ROW), (200, json!({"y": y, "z": {"shape": [1, 2], "data": [-1.0, -2.0]}})));
    expect(run("", &ROW.replace('x', "q")), 400, "is unknown");
    expect(run("", &ROW.replace("[1, 2],", "[2],")), 400, "has the shape [2]");
    expect(run("", &ROW.replace("[1, 2],", "[9999999999, 2],")), 400, "but there are 16");
    expect(run("", "{"), 400, "EOF");
    expect(run("deadline-ms: soon\r\n", ROW), 400, "no count");
    expect(run("", &format!("{ROW:1001}")), 413, "limit");

    // From here on, every request's tasks wait for the gate.
    let gate = Gate::new(fixture);
    gate.task(&rt.writing(&token)).submit().unwrap();
    expect(run("deadline-ms: 20\r\n", ROW), 504, "deadline");
    let before = rt.stats().pending_tasks;
    let held = send(address, "POST /run", "", ROW);
    wait_until(|| rt.stats().pending_tasks > before);
    expect(run("", ROW), 503, "too many requests");
    assert_eq!(answer(send(address, "GET /health", "", "")).0, 200);

    stop.send(()).unwrap();
    wait_until(|| TcpStream::connect(address).is_err());
    assert!(!server.is_finished());
    drop(gate);
    assert_eq!(answer(held).1["y"], y);
    executor.block_on(server).unwrap().unwrap();
}
