-- The tables of mqsql, version 2.

CREATE TABLE IF NOT EXISTS "mq_outbox" (
    seq         INTEGER PRIMARY KEY AUTOINCREMENT,
    hold        BIGINT NOT NULL DEFAULT 0,
    enqueued_at BIGINT NOT NULL,
    deliver_at  BIGINT NOT NULL,
    topic       VARCHAR(255) NOT NULL,
    message_id  BLOB NOT NULL,
    message_key BLOB NOT NULL,
    tag         BLOB NOT NULL,
    headers     BLOB NOT NULL,
    body        BLOB NOT NULL,
    UNIQUE (hold, seq)
);

CREATE TABLE IF NOT EXISTS "mq_holds" (
    id         BIGINT NOT NULL PRIMARY KEY,
    lane       BLOB NOT NULL UNIQUE,
    seq        BIGINT NOT NULL,
    attempts   BIGINT NOT NULL,
    retry_at   BIGINT NOT NULL,
    last_error BLOB NOT NULL,
    UNIQUE (retry_at, id)
);

CREATE TABLE IF NOT EXISTS "mq_inbox" (
    id         BLOB NOT NULL PRIMARY KEY,
    created_at BIGINT NOT NULL,
    UNIQUE (created_at, id)
);

CREATE TABLE IF NOT EXISTS "mq_fences" (
    id         BLOB NOT NULL PRIMARY KEY,
    created_at BIGINT NOT NULL,
    outcome    VARCHAR(8) NOT NULL,
    UNIQUE (created_at, id)
);

CREATE TABLE IF NOT EXISTS "mq_claims" (
    id         BLOB NOT NULL PRIMARY KEY,
    created_at BIGINT NOT NULL,
    holder     VARCHAR(32) NOT NULL,
    UNIQUE (created_at, id)
);

CREATE TABLE IF NOT EXISTS "mq_timers" (
    name        BLOB NOT NULL PRIMARY KEY,
    due_at      BIGINT NOT NULL,
    cron        BLOB NOT NULL,
    topic       VARCHAR(255) NOT NULL,
    message_id  BLOB NOT NULL,
    message_key BLOB NOT NULL,
    tag         BLOB NOT NULL,
    headers     BLOB NOT NULL,
    body        BLOB NOT NULL,
    UNIQUE (due_at, name)
);

CREATE TABLE IF NOT EXISTS "mq_state" (
    id            INTEGER NOT NULL PRIMARY KEY,
    version       INTEGER NOT NULL,
    relay         VARCHAR(32) NOT NULL DEFAULT '',
    relay_until   BIGINT NOT NULL DEFAULT 0,
    relay_beats   BIGINT NOT NULL DEFAULT 0,
    pruned_before BIGINT NOT NULL DEFAULT 0
);

INSERT INTO "mq_state" (id, version) VALUES (1, 1) ON CONFLICT DO NOTHING;
