//! Clients of the server over loopback, beside the same clients inside the process.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use gpulanes::{DType, Runtime};
use gpulanes_onnx::{Array, Model};
use gpulanes_serve::Server;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;

use crate::calls::{self, SCALE};
use crate::load::{self, client, medians, round};

/// A connection that sends one request again and again.
struct Connection {
    socket: BufReader<TcpStream>,
    request: Vec<u8>,
    answer: Vec<u8>,
}

impl Connection {
    async fn open(address: SocketAddr, name: &str, input: &Array) -> Result<Self> {
        let size = json!({"binary_data_size": input.as_bytes().len()});
        let tensor =
            json!({"name": name, "datatype": "FP16", "shape": input.shape(), "parameters": size});
        let header =
            json!({"inputs": [tensor], "parameters": {"binary_data_output": true}}).to_string();
        let (start, len) = (header.len(), header.len() + input.as_bytes().len());
        let head = format!(
            "POST /v2/models/m/infer HTTP/1.1\r\ncontent-length: {len}\r\ninference-header-content-length: {start}\r\n\r\n{header}"
        );
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let request = [head.as_bytes(), input.as_bytes()].concat();
        Ok(Self { socket: BufReader::new(socket), request, answer: Vec::new() })
    }

    /// Returns the answer's status.
    async fn call(&mut self) -> Result<u16> {
        self.socket.write_all(&self.request).await?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(
                self.socket.read_line(&mut head).await? > 0,
                "the server has closed the connection"
            );
        }
        let len = head.lines().find_map(|it| it.strip_prefix("content-length: "));
        self.answer.resize(len.context("the answer has no length")?.parse()?, 0);
        self.socket.read_exact(&mut self.answer).await?;
        Ok(head[9..12].parse()?)
    }
}

pub fn run(rt: &Runtime, path: &Path, clients: usize) -> Result<()> {
    let model = load::network(rt, path, 64)?;
    let inputs = calls::inputs(&model, clients)?;
    let serving = tokio::runtime::Runtime::new()?;
    let listener = serving.block_on(TcpListener::bind("127.0.0.1:0"))?;
    let address = listener.local_addr()?;
    let server = Server::new(rt).loading(Model::builder().dtype(DType::F16), 64).model("m", path);
    let server = serving.spawn(server.serve(listener, None, std::future::pending()));

    let tokio =
        tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_io().build()?;
    let open = inputs.iter().map(|it| Connection::open(address, model.inputs()[0].name(), it));
    let mut connections = tokio.block_on(try_join_all(open))?;
    // The model is not ready until it is warm.
    while tokio.block_on(connections[0].call())? == 503 {
        ensure!(!server.is_finished(), "the server has failed");
        std::thread::sleep(Duration::from_millis(10));
    }
    let connections = Vec::from_iter(connections.into_iter().map(|it| Arc::new(Mutex::new(it))));
    let over_http = || {
        let spawn = |end: Instant, connection: Arc<Mutex<Connection>>| {
            tokio.spawn(async move {
                let request = || async {
                    let status = connection.lock().await.call().await?;
                    ensure!(status == 200, "the server answered {status}");
                    Ok(())
                };
                client(end, request).await
            })
        };
        let all = |end| {
            tokio
                .block_on(try_join_all(connections.iter().map(|it| spawn(end, it.clone()))))?
                .into_iter()
                .collect()
        };
        Ok(round(all, SCALE)?.us_each)
    };
    let inside = || calls::on_threads(&tokio, &model, &inputs);
    load::warm_up(rt, &model, inside)?;
    (0..10).try_for_each(|_| over_http().map(drop))?;
    let [served, direct] = medians([&over_http, &inside])?;
    let (more, share) = (served - direct, 100.0 * direct / served);
    println!(
        "{clients} client(s): {served:.1} µs a request over HTTP, {direct:.1} in the process; {more:.1} µs more, {share:.0}% of the throughput"
    );
    serving.shutdown_background();
    Ok(())
}
