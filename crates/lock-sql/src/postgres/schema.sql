CREATE SEQUENCE IF NOT EXISTS public.fenced_lock_fence;
CREATE TABLE IF NOT EXISTS public.fenced_lock_resource (id bytea PRIMARY KEY, fence bigint NOT NULL);
CREATE TABLE IF NOT EXISTS public.fenced_lock_state (id int PRIMARY KEY, format bigint NOT NULL, ceiling bigint NOT NULL);
INSERT INTO public.fenced_lock_state VALUES (1, 1, 0) ON CONFLICT DO NOTHING;
