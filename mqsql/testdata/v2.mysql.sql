-- The tables of mqsql, version 2.

CREATE TABLE IF NOT EXISTS `mq_outbox` (
    seq         BIGINT AUTO_INCREMENT PRIMARY KEY,
    hold        BIGINT NOT NULL DEFAULT 0,
    enqueued_at BIGINT NOT NULL,
    deliver_at  BIGINT NOT NULL,
    topic       VARCHAR(255) NOT NULL,
    message_id  VARBINARY(767) NOT NULL,
    message_key VARBINARY(767) NOT NULL,
    tag         VARBINARY(767) NOT NULL,
    headers     LONGBLOB NOT NULL,
    body        LONGBLOB NOT NULL,
    UNIQUE (hold, seq)
) ENGINE=InnoDB;

CREATE TABLE IF NOT EXISTS `mq_holds` (
    id         BIGINT NOT NULL PRIMARY KEY,
    lane       VARBINARY(767) NOT NULL UNIQUE,
    seq        BIGINT NOT NULL,
    attempts   BIGINT NOT NULL,
    retry_at   BIGINT NOT NULL,
    last_error LONGBLOB NOT NULL,
    UNIQUE (retry_at, id)
) ENGINE=InnoDB;

CREATE TABLE IF NOT EXISTS `mq_inbox` (
    id         VARBINARY(767) NOT NULL PRIMARY KEY,
    created_at BIGINT NOT NULL,
    UNIQUE (created_at, id)
) ENGINE=InnoDB;

CREATE TABLE IF NOT EXISTS `mq_fences` (
    id         VARBINARY(767) NOT NULL PRIMARY KEY,
    created_at BIGINT NOT NULL,
    outcome    VARCHAR(8) NOT NULL,
    UNIQUE (created_at, id)
) ENGINE=InnoDB;

CREATE TABLE IF NOT EXISTS `mq_claims` (
    id         VARBINARY(767) NOT NULL PRIMARY KEY,
    created_at BIGINT NOT NULL,
    holder     VARCHAR(32) NOT NULL,
    UNIQUE (created_at, id)
) ENGINE=InnoDB;

CREATE TABLE IF NOT EXISTS `mq_timers` (
    name        VARBINARY(767) NOT NULL PRIMARY KEY,
    due_at      BIGINT NOT NULL,
    cron        VARBINARY(767) NOT NULL,
    topic       VARCHAR(255) NOT NULL,
    message_id  VARBINARY(767) NOT NULL,
    message_key VARBINARY(767) NOT NULL,
    tag         VARBINARY(767) NOT NULL,
    headers     LONGBLOB NOT NULL,
    body        LONGBLOB NOT NULL,
    UNIQUE (due_at, name)
) ENGINE=InnoDB;

CREATE TABLE IF NOT EXISTS `mq_state` (
    id            INTEGER NOT NULL PRIMARY KEY,
    version       INTEGER NOT NULL,
    relay         VARCHAR(32) NOT NULL DEFAULT '',
    relay_until   BIGINT NOT NULL DEFAULT 0,
    relay_beats   BIGINT NOT NULL DEFAULT 0,
    pruned_before BIGINT NOT NULL DEFAULT 0
) ENGINE=InnoDB;

INSERT IGNORE INTO `mq_state` (id, version) VALUES (1, 1);
