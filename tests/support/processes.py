import time

import psutil


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
    except psutil.NoSuchProcess:
        return True


def get_listening_hosts(processes):
    connections = [connection for process in processes for connection in process.net_connections()]
    return {
        connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN
    }


def list_committed_ids(store):
    return sorted(path.parent.name for path in store.glob("*-*/*/zarr.json"))
